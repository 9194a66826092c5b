"""Tables as people save them give the clean one's values, or a message with the cause."""

import astropy.units as u
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy.table import QTable, Table
from hypothesis import given
from hypothesis import strategies as st

import dcgemm
from dcgemm.workflows.geometry import directions_of, frequencies_of, positions_of

POSITIONS = [[1.5, -2, 0], [1250, 4.25, 0.5]]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (path := tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,0\n1250,4.25,0.5",
        "  1.5   -2  0  # centre\n1.25E3 +4.25 .5\n",
        "# antenna_id,east_m,north_m,up_m\n0,1.5,-2,0\n49,1250,4.25,0.5\n",
        "\ufeffEast (m);North (m);Up (m)\r\n1,5;−2;0\r\n;;\r\n1250;4,25;0,5\r\n",
        "Surveyed in 2024\n\nname\tz [cm]\tY\tX (km)\tnote\nA 1\t0\t-2\t0.0015\nA 2\t50\t4.25\t1.25\tnew\n",
        'x,y,z,\n"1.5", "-2", "0",\n# 9,9,9\n"1250", "4.25", "0.5",\n',
        "name east (m) north (m) up (m)\nA1 1.5 -2 0\nA2 1250 4.25 0.5\n",
        "A1 1.5 -2 0\nA2 1250 4.25 0.5\n",
        "# north east up\n-2,1.5,0\n4.25,1250,0.5\n",
        "# up, east, north\n0 1.5 -2\n0.5 1250 4.25\n",
        "# ENU east north up\n1.5,-2,0\n1250,4.25,0.5\n",
        "# columns: north east up\n-2 1.5 0\n4.25 1250 0.5\n",
        "east,north,up\n# cm,cm,cm\n150,-200,0\n125000,425,50\n",
        "name,east,north,up\n,[km],[m],[cm]\nA,0.0015,-2,0\nB,1.25,4.25,50\n",
        "# (mm) (mm) (mm)\n1500 -2000 0\n1250000 4250 500\n",
        "# surveyed 2 km from the road\n1.5,-2,0\n1250,4.25,0.5\n",
        "1,1.5,-2,0\n2,1250,4.25,0.5\n",
        "Höhe egal,x,y,z\né,1.5,-2,0\nü,1250,4.25,0.5\n".encode("cp1252"),
    ],
)
def test_positions_as_people_save_them(saved, text):
    np.testing.assert_allclose(positions_of(saved(text)), POSITIONS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows of numbers"),
        ("x,y,z\n1,2,3\n".encode("utf-16"), "UTF-16"),
        ("lat,lon,height\n53.4,6.7,0\n", "line 1.*not a known header"),
        ("x (ft),y (ft),z (ft)\n1,2,3\n", "not a known header"),
        ("x,y,z\nft,ft,ft\n1,2,3\n", "unit 'ft' does not suit"),
        ("x (m),y (m),z (m)\n# km,km,km\n1,2,3\n", "both the units 'm' and 'km'"),
        ("# all in km\n1,2,3\n", "speaks of km"),
        ("Units: feet\nx,y,z\n1,2,3\n", "speaks of feet"),
        ("x,y,z\n1,2,3 # km\n", "speaks of km"),
        ("km_x,km_y,km_z\n1,2,3\n", "speaks of km"),
        ("x,y,z,unit\n1,2,3,cm\n", "speaks of cm"),
        ("# column 1: north\n# column 2: east\n# column 3: up\n1,2,3\n", "may name other columns"),
        ("# lat lon height\n53.4,6.7,0\n", "may name other columns"),
        ("id east north up diameter\nA 1 2 3 25\n10 20 30 25\n", "line 3 has 4 cells"),
        ("# id east north up diameter\n10 20 30 25\n", "line 2 has 4 cells"),
        ("A NaN NaN NaN\nB 1 2 3\n", "line 1: 'NaN'"),
        ("# in units of 1 km\n1,2,3\n", "speaks of km"),
        ("# NED\n1,2,3\n", "may name other columns"),
        ("0,1,2\n1.5,-2,0\n7,4,2\n", "pandas"),
        (",0,1,2\n0,1.5,-2,0\n1,7,4,2\n", "pandas"),
        ("x (km),y,z\n1e308,0,0\n", "infinity"),
        ("x,y,z\n1,2,3\n4,,6\n", "line 3: ''"),
        ("x,y,z\n1,2,3\n4,nan,6\n", "line 3: 'nan'"),
        ("x,y,z\n1,2,3\n#DIV/0!,5,6\n", "line 3: '#DIV/0!'"),
        ("x,y,z\n1,2,3\n1,250,5,6\n", "line 3 has 4 cells"),
        ("name,x,y,z\nA,1,2,3\nTotal,1,2,3\n", "line 3, 'Total'"),
        ("x;y;z\n1,250;2;3\n", "decimals or thousands"),
        ("x;y;z\n1.250;2,5;3\n", "decimals or thousands"),
        ("1,5.5,2\n2,6.5,3\n3,7,4\n", "the first may number the rows"),
        ("x,y,z\n3826577,461022,5064892\n", "geocentric"),
    ],
)
def test_positions_that_could_be_misread_are_refused(saved, text, cause):
    with pytest.raises(ValueError, match=cause):
        positions_of(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "90 60\n180 0\n",
        "Elevation (°),Azimuth (°)\n60,90\n0,-180\n".encode("cp1252"),
        "az_rad,el_rad\n1.5707963,1.0471976\n3.1415927,0\n",
        "beam,l,m\nA,0.5,0\nB,0,-1\n",
        "0.5,0,0.8660254\n0,-1,0\n",
    ],
)
def test_directions_in_each_form(saved, text):
    np.testing.assert_allclose(directions_of(saved(text)), [[0.5, 0, 0.8660254], [0, -1, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0.5,0.1\n0.2,0.3\n", "angles or cosines"),
        ("az,el\n10,20\n30,120\n", "row 2 .* beyond 90"),
        ("0,1\n30,60\n90,45\n", "pandas"),
        ("# radians\n1.5,1.2\n", "speaks of radians"),
        ("# cosines: l is first, then m\n# made in May\n1,0\n0.5,2\n", "may name other columns"),
        ("ra,dec\n350.8,58.8\n", "not a known header"),
        ("l,m\n0.9,0.9\n", "above 1"),
        ("7,10,20\n9,30,40\n", "not a unit vector"),
    ],
)
def test_directions_that_could_be_misread_are_refused(saved, text, cause):
    with pytest.raises(ValueError, match=cause):
        directions_of(saved(text))


def test_frequencies_from_a_table_or_a_step(saved):
    table = saved("channel,Frequency [MHz]\n0,150.5\n1,150.25\n")
    for band in (
        (table, None),
        ("0.1505 GHz", "-250kHz"),
        ([150.5e6, 150.25e6], None),
        ([150.5, 150.25] * u.MHz, None),
        (150.5 * u.MHz, -250 * u.kHz),
        (xr.DataArray([0.1505, 0.15025], attrs={"units": "GHz"}), None),
    ):
        np.testing.assert_allclose(frequencies_of(*band, {"channel": 2}).values, [150.5e6, 150.25e6])
    fine = frequencies_of([[150.5, 151]] * u.MHz, None, {"channel": 1, "subchannel": 2})
    assert fine.values.tolist() == [[150.5e6, 151e6]]


EAST, NORTH, UP = np.transpose(POSITIONS)
QUANTITIES = QTable(
    {"name": ["A", "B"], "north": NORTH * 100 * u.cm, "up": UP * u.m, "east": EAST / 1e3 * u.km}
)
FRAME = pd.DataFrame({"Up": UP, "East (km)": EAST / 1e3, "North": NORTH})


@pytest.mark.parametrize(
    "table",
    [
        np.divide(POSITIONS, 1e3) * u.km,
        QUANTITIES,
        Table(QUANTITIES),
        FRAME,
        FRAME.to_records(),
        FRAME.to_dict("list"),
        pd.DataFrame(POSITIONS),
        xr.DataArray(FRAME),
        xr.DataArray(FRAME).T,
        xr.DataArray(np.multiply(POSITIONS, 1e3), attrs={"units": "millimetres"}),
        xr.Dataset(
            {"y": ("antenna", NORTH), "x": ("antenna", EAST / 1e3, {"units": "km"}), "z": ("antenna", UP)}
        ),
    ],
    ids=lambda table: type(table).__name__,
)
def test_positions_in_memory_keep_their_names_and_units(table):
    np.testing.assert_allclose(positions_of(table), POSITIONS)


@pytest.mark.parametrize("delimiter", " ,")
def test_positions_as_astropy_and_pandas_save_them(tmp_path, delimiter):
    QUANTITIES.write(tmp_path / "table.ecsv", delimiter=delimiter)
    FRAME.to_csv(tmp_path / "frame.csv", sep=delimiter, index=delimiter == ",")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(positions_of(path), POSITIONS)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (POSITIONS * u.s, "unit 's' does not suit"),
        (pd.DataFrame(POSITIONS, columns=["lat", "lon", "height"]), "columns .* are not known"),
        (np.ma.masked_equal(POSITIONS, 0), "mask"),
        (Table({"x": EAST, "y": NORTH, "z": np.ma.masked_equal(UP, 0)}), "mask"),
        (FRAME.replace(0.0, np.nan), "NaN"),
    ],
)
def test_positions_in_memory_that_could_be_misread_are_refused(table, cause):
    with pytest.raises(dcgemm.DcgemmError, match=cause):
        positions_of(table)


def test_a_view_keeps_its_unit_and_one_row_its_names():
    view = dcgemm.open(xr.DataArray(np.divide(POSITIONS, 1e3), attrs={"units": "km"}))
    np.testing.assert_allclose(positions_of(view[:, :]), POSITIONS)
    for row in (series := pd.Series({"elevation": 60, "azimuth": 90})), xr.DataArray(series):
        np.testing.assert_allclose(directions_of(row), [[0.5, 0, 0.8660254]], atol=1e-6)


def test_angles_in_radians_and_very_many_directions():
    azimuth = np.linspace(0, 6, 40_000)
    vectors = directions_of(np.column_stack([azimuth, 0 * azimuth]) * u.rad)
    np.testing.assert_allclose(vectors, np.column_stack([np.sin(azimuth), np.cos(azimuth), 0 * azimuth]))


_PIECES = [
    *'xyzlm,;|#\t \n"-.e0123',
    "east",
    "north",
    "up",
    "az",
    "el",
    "km",
    "(rad)",
    "1.5",
    "1e308",
    "\n# ",
]


@given(st.binary() | st.lists(st.sampled_from([*_PIECES, "# %ECSV\n", "datatype: ["])).map("".join))
def test_any_text_gives_finite_numbers_or_our_error(saved, text):
    for read in positions_of, directions_of, lambda path: frequencies_of(path, 1, {"channel": 2}).values:
        try:
            values = read(saved(text))
        except dcgemm.DcgemmError:
            continue
        assert values.size
        assert np.isfinite(values).all()


@given(
    rows=st.lists(st.tuples(*[st.floats(-1e3, 1e3)] * 3), min_size=1, max_size=4),
    order=st.permutations(range(3)),
    unit=st.sampled_from([("m", 1), ("km", 1e3), ("cm", 0.01)]),
    separators=st.tuples(*[st.sampled_from([",", ", ", ";", "\t", " ", " | "])] * 2),
    header=st.sampled_from(["{names}", "# {names}", "Site 7\n\n# Local {names}"]),
    units_apart=st.booleans(),
)
def test_any_layout_gives_its_numbers_or_our_error(saved, rows, order, unit, separators, header, units_apart):
    (unit, worth), (in_header, in_rows) = unit, separators
    names = [["east", "north", "up"][i] + f" ({unit})" * (not units_apart) for i in order]
    lines = [header.format(names=in_header.join(names)), *[f"# {in_header.join([unit] * 3)}"] * units_apart]
    lines += [in_rows.join(repr(row[i]) for i in order) for row in rows]
    try:
        values = positions_of(saved("\n".join(lines)))
    except dcgemm.DcgemmError:
        assert in_header != in_rows or "Local" in header
    else:
        np.testing.assert_array_equal(values, np.multiply(rows, worth))

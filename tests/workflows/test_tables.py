"""Tables as people save them give the clean one's values, or a message with the cause."""

import numpy as np
import pytest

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
        ("x,y,z\nkm,km,km\n1,2,3\n", "line 2: 'km'"),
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
    for given in ((table, None), ("0.1505 GHz", "-250kHz"), ([150.5e6, 150.25e6], None)):
        np.testing.assert_allclose(frequencies_of(*given, {"channel": 2}).values, [150.5e6, 150.25e6])

"""Today's public surface includes the release's. It may have more."""

import json

import numpy as np
import pytest
from distributed import Client, LocalCluster

import dcgemm
from dcgemm import workflows
from dcgemm.dashboard.serving import install
from tests.clusters import LOOPBACK, wait_until
from tests.oracle import raises, random
from tests.signals import POSITIONS

from . import surface

RELEASE = json.loads(surface.FILE.read_text())
A, SKY = random((5, 5)), {"positions": POSITIONS, "frequency": 150e6}
TAKING_OPTIONS = {
    "gemm": ((A, A), {}),
    "herk": ((A,), {}),
    "hemm": ((A, A), {}),
    "symm": ((A, A), {}),
    "quadform": ((A, A), {}),
    "series": ((A, ["sin"]), {}),
    "transpose": ((A,), {}),
    "verify": ((A, A, A @ A), {}),
    "operator": ((A,), {}),
    "workflows.correlate.run": ((A,), {}),
    "workflows.beamform.run": ((A,), SKY | {"directions": [[0, 80]]}),
    "workflows.image.run": ((A,), SKY | {"pixels": 3}),
    "workflows.coils.run": ((A,), {}),
}


def assert_includes(today, released):
    lost = {name: sorted({*items} - {*today.get(name, ())}) for name, items in released.items()}
    assert {name: items for name, items in lost.items() if items} == {}


@pytest.mark.parametrize("part", ["names", "attributes", "keys"])
def test_python_has_the_releases(part):
    assert_includes(getattr(surface, part)(), RELEASE[part])


@pytest.mark.parametrize("name", RELEASE["signatures"])
def test_a_function_takes_what_it_took(name):
    released, today = RELEASE["signatures"][name], surface.parameters(surface.functions()[name])
    positional = [x for x in released if "POSITIONAL" in x[0]]
    assert today[: len(positional)] == positional
    assert [x for x in released if x not in today] == []
    assert [x for x in today if x not in released and x[1] and len(x) < 3] == [], "these need defaults"


@pytest.mark.parametrize(
    "name", [name for name, x in RELEASE["signatures"].items() if x[-1][0] == "VAR_KEYWORD"]
)
def test_a_function_knows_every_option(name):
    """None stands for an option's default."""
    function, (arguments, keywords) = surface.functions()[name], TAKING_OPTIONS[name]
    function(*arguments, **keywords, **dict.fromkeys(RELEASE["options"]) | {"threads": 2})
    with raises(TypeError, "xyzzy"):
        function(*arguments, **keywords, xyzzy=None)


def test_the_classes_are_those_of_what_is_returned():
    result = dcgemm.gemm(A, A, threads=2)
    assert isinstance(result, dcgemm.Result)
    assert isinstance(dcgemm.open(A), dcgemm.View)
    assert isinstance(dcgemm.verify(A, A, np.asarray(result), threads=2), dcgemm.Verdict)
    assert isinstance(workflows.correlate.run(A, threads=2), workflows.Outcome)
    assert dcgemm.DcgemmError is dcgemm.errors.DcgemmError


@pytest.mark.parametrize("name", RELEASE["commands"])
def test_a_command_takes_what_it_took(name):
    released, today = RELEASE["commands"][name], surface.commands()[name]
    count = len(released["positionals"])
    assert today["positionals"][:count] == released["positionals"]
    assert set(today["positionals"][count:]) <= {"?", "*"}
    assert set(today["required"]) <= set(released["required"])
    assert set(released["flags"]) - set(today["flags"]) == set()


def test_the_commands_print_the_releases_keys(tmp_path):
    assert_includes(surface.printed_keys(tmp_path), RELEASE["printed"])


@pytest.fixture(scope="module")
def client():
    """Its worker is a thread of this process, which starts seconds sooner."""
    sizes = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": None}
    with (
        LocalCluster(processes=False, protocol="tcp://", **sizes, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_a_scheduler_serves_a_job_of_the_release(client):
    """The release's client calls `install` by its module and name, and then publishes as here."""
    released, job = RELEASE["served"], RELEASE["served"]["job"]
    installed = client.run_on_scheduler(install)
    assert installed.keys() >= set(released["install"])
    assert installed["version"] == released["figures"]
    client.sync(client.scheduler.dcgemm_publish, client=client.id, text=json.dumps(job))

    figures = surface.figures(client, job["id"])
    [served] = [x for x in figures["jobs"] if x["id"] == job["id"]]
    assert figures["version"] == released["figures"]
    assert served.keys() >= {*job, "age"}
    assert [key for key in job if key != "detail" and served[key] != job[key]] == []
    assert set(released["metrics"]) - set(surface.metrics(client, job["id"])) == set()
    assert "dcgemm" in surface.get(client, "/dcgemm")


def test_todays_job_has_the_releases_figures(client):
    def finished():
        return [
            x for x in surface.figures(client)["jobs"] if (x["operation"], x["state"]) == ("herk", "finished")
        ]

    dcgemm.herk(A, client=client)
    wait_until(finished)
    assert finished()[0].keys() >= {*RELEASE["served"]["job"], "age"} - {"detail"}

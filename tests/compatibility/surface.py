"""Describes the public surface of whichever dcgemm is imported. `surface.json` is that of the release."""

import argparse
import http.client
import inspect
import json
import re
from pathlib import Path

import numpy as np
import scipy.sparse
from prometheus_client.parser import text_string_to_metric_families

import dcgemm
from dcgemm import errors, workflows
from dcgemm.cli.main import build_parser
from dcgemm.dashboard.serving import install
from tests.clusters import started
from tests.oracle import random, stored
from tests.signals import POSITIONS, noise

from .cases import printed

FILE = Path(__file__).with_name("surface.json")
CPU = {"threads": 2, "device": "cpu"}
WORKFLOWS = "correlate", "beamform", "image", "coils"
_PROTOCOLS = "__array__", "__array_ufunc__", "__bool__", "__getitem__", "__invert__", "_repr_html_"


def describe(folder):
    with started(1) as client:
        job = _published_job(client)
        served = {"install": sorted(client.run_on_scheduler(install)), "figures": figures(client)["version"]}
        served |= {"job": job, "metrics": metrics(client, job["id"])}
    return {
        "names": names(),
        "signatures": {name: parameters(function) for name, function in functions().items()},
        "options": _options(),
        "attributes": attributes(),
        "keys": keys(),
        "commands": commands(),
        "printed": printed_keys(folder),
        "served": served,
    }


# Python


def names():
    """Return the names that the packages export, and the classes from which each error derives."""
    classes = {name: x for name, x in vars(errors).items() if inspect.isclass(x) and issubclass(x, Exception)}
    exported = {
        package.__name__: sorted(name for name in package.__all__ if hasattr(package, name))
        for package in (dcgemm, workflows)
    }
    return exported | {f"errors.{name}": [base.__name__ for base in x.__mro__] for name, x in classes.items()}


def functions():
    """Return each public function and method, and the classes that a caller can construct, by name."""
    found = {name: x for name in dcgemm.__all__ if inspect.isroutine(x := getattr(dcgemm, name))}
    found |= {f"workflows.{name}.run": getattr(workflows, name).run for name in WORKFLOWS}
    found |= {"Verdict": dcgemm.Verdict, "Outcome": workflows.Outcome, "dashboard.serving.install": install}
    for kind in (dcgemm.Result, dcgemm.View, dcgemm.Verdict, workflows.Outcome):
        methods = inspect.getmembers(kind, inspect.isfunction)
        found |= {f"{kind.__name__}.{name}": x for name, x in methods if not name.startswith("_")}
    return found


def parameters(function):
    """Return the kind, the name and the default of each. The names of *args and **kwargs do not matter."""
    return [
        [x.kind.name, "" if x.kind.name.startswith("VAR") else x.name]
        + [repr(x.default)] * (x.default is not x.empty)
        for x in inspect.signature(function).parameters.values()
    ]


def _options():
    try:
        dcgemm.gemm([1], [1], xyzzy=None)
    except TypeError as error:
        return re.search("the options are (.*)", str(error))[1].split(", ")


def _examples():
    a = random((4, 4))
    result = dcgemm.gemm(a, a, verify=True, **CPU)
    outcome = workflows.correlate.run(a, **CPU)
    verdict = dcgemm.verify(a, a, result, **CPU)
    return {"Result": result, "report": result.report, "Verdict": verdict, "Outcome": outcome}


def attributes():
    """Return the public attributes of an instance of each class."""
    instances = _examples() | {"View": dcgemm.open([1])}
    return {
        name: [attribute for attribute in dir(x) if attribute[0] != "_" or attribute in _PROTOCOLS]
        for name, x in instances.items()
    }


def keys():
    """Return the keys of each `to_dict()`."""
    a, large, dry = random((4, 4)), np.broadcast_to(np.complex64(1), (2048, 2048)), CPU | {"dry_run": True}
    sparse = scipy.sparse.csr_array(a)
    planned = {
        "gemm": dcgemm.gemm(a, a, **dry),
        "herk": dcgemm.herk(a, **dry),
        "hemm": dcgemm.hemm(a, a, **dry),
        "hemm of a vector": dcgemm.hemm(large, large[0], **dry),
        "a reduction": dcgemm.gemm(a, a, reduce="power", **dry),
        "quadform": dcgemm.quadform(a, a, **dry),
        "series": dcgemm.series(a, ["sin"], **dry),
        "transpose": dcgemm.transpose(a, **dry),
        "a sparse product": dcgemm.gemm(sparse, a, **dry),
        "a sparse transpose": dcgemm.transpose(sparse, **dry),
    }
    found = {f"plan of {name}": result.plan for name, result in planned.items()}
    found |= {name: x for name, x in _examples().items() if name != "Result"}
    return {name: key_paths(x.to_dict()) for name, x in found.items()}


def key_paths(document):
    """Return the keys of a JSON document at all depths, such as "sizes.cpu.seconds"."""
    if isinstance(document, list):
        return sorted({path for item in document for path in key_paths(item)})
    if not isinstance(document, dict):
        return []
    return sorted([*document, *(f"{key}.{path}" for key, x in document.items() for path in key_paths(x))])


# The command line


def commands(parser=None, name="dcgemm"):
    """Return for each command its positional arguments, and how many values each flag takes."""
    found = {name: (own := {"positionals": [], "required": [], "flags": []})}
    for action in (parser or build_parser())._actions:
        values = 1 if action.nargs is None else action.nargs
        if action.nargs == argparse.PARSER:
            for word, inner in action.choices.items():
                found |= commands(inner, f"{name} {word}")
        elif action.option_strings:
            own["flags"] += [f"{flag} takes {values}" for flag in action.option_strings]
            own["required"] += action.option_strings * action.required
        else:
            own["positionals"].append(values)
    return found


def printed_keys(folder):
    """Return the keys of what each command prints with --json."""
    a, x, c, places, sky = (folder / name for name in ("a.npy", "x", "c", "positions.npy", "directions.npy"))
    np.save(a, random((5, 5)))
    np.save(places, POSITIONS)
    np.save(sky, [[0, 80], [40, 30]])
    stored(x, noise(8, 5, 3))
    scipy.sparse.save_npz(folder / "s.npz", scipy.sparse.csr_array(np.eye(3)))
    cpu = ["--threads=2", "--device=cpu"]
    band = ["--frequency=150MHz", "--channel-width=1MHz", *cpu]
    lines = {
        "gemm": ["gemm", a, a, c, "--verify", *cpu],
        "gemm --dry-run": ["gemm", a, a, folder / "none", "--dry-run", *cpu],
        "herk": ["herk", a, folder / "herk", *cpu],
        **{name: [name, a, a, folder / name, *cpu] for name in ("hemm", "symm", "quadform")},
        "transpose": ["transpose", a, folder / "transpose", *cpu],
        "series": ["series", a, folder / "series", "--functions=sin", *cpu],
        "verify": ["verify", a, a, c, *cpu],
        "plan": ["plan", "--shape", 99, 99, 99, "--memory=1GiB", "--threads=2"],
        "info": ["info", c],
        "info of a file": ["info", a],
        "convert": ["convert", a, folder / "dense"],
        "convert to CSR": ["convert", folder / "s.npz", folder / "sparse"],
        "profile": ["profile", folder / "profile", "--largest=8", "--threads=2"],
        "doctor": ["doctor", "--threads=2"],
        "demo": ["demo", "--size=16", "--threads=2"],
        "correlate": ["workflow", "correlate", x, *band],
        "correlate --dry-run": ["workflow", "correlate", x, "--dry-run", *band],
        "beamform": ["workflow", "beamform", x, "--positions", places, "--directions", sky, "--mvdr", *band],
        "image": ["workflow", "image", a, "--positions", places, "--pixels=5", *band],
        "coils": ["workflow", "coils", x, *cpu],
    }
    return {name: key_paths(printed(*words)) for name, words in lines.items()}


# The scheduler


def get(client, route):
    connection = http.client.HTTPConnection("127.0.0.1", client.scheduler_info()["services"]["dashboard"])
    connection.request("GET", route)
    with connection.getresponse() as response:
        assert response.status == 200, route
        return response.read().decode()


def figures(client, job=""):
    return json.loads(get(client, f"/dcgemm.json?job={job}"))


def metrics(client, job):
    """Return the type of each metric, and the name and the labels of each of this job's samples."""
    families = [x for x in text_string_to_metric_families(get(client, "/metrics")) if "dcgemm_" in x.name]
    samples = [sample for family in families for sample in family.samples if sample.labels["id"] == job]
    return sorted(
        [f"{family.name} is a {family.type}" for family in families]
        + [f"{sample.name} has {name}={value}" for sample in samples for name, value in sample.labels.items()]
    )


def _published_job(client):
    """Return the state that a job sends to its scheduler. It lasts long enough to have a limit."""
    a = dcgemm.generated(lambda i, j: i - 1j * j, (4096, 4096))
    dcgemm.gemm(a, a, reduce="power", integrate=4096, client=client, memory="64MiB")
    [job] = figures(client, figures(client)["jobs"][0]["id"])["jobs"]
    assert job["limit"]
    return {key: value for key, value in job.items() if key != "age"}

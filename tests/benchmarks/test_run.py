"""The runner and its command. Nothing here asserts a time."""

import dataclasses
import functools
import itertools
import os
import pickle
import threading
import types

import jax
import pytest

from benchmarks import __main__
from benchmarks.harness import cache, measure, results, run, workers
from benchmarks.harness.run import Run
from benchmarks.harness.workload import OURS, REFERENCE
from benchmarks.ops import (
    linear_loss,
    tables,
)
from tests.benchmarks.rows import one_row, relu


def wrong(x):
    return 1.01 * jax.nn.relu(x)


def broken(x):
    raise MemoryError("too large")


def crash():
    os._exit(3)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "run.json"


def test_a_failure_keeps_the_other_figures_and_earlier_rows(output):
    several = relu("act/a", wrong=wrong, broken=broken)
    several = dataclasses.replace(several, torch_contenders={"Torch": broken})
    results.save({"earlier": {}}, output)
    failures = Run(output, "abc").here([several, relu("act/b", **{OURS: wrong}), relu()])
    assert set(failures) == {"act/a, wrong", "act/a, broken", "act/a, Torch", "act/b"}
    assert "jax_ops is off by 1.0e-02" in failures["act/b"]
    saved = results.read(output)
    assert list(saved) == ["earlier", "act/a", "act/relu"]
    assert list(saved["act/a"]["contenders"]) == [OURS, REFERENCE, "jnp"]


def test_an_inexact_peer_excuses_no_other_contender(output):
    row = relu("act/a", known=wrong, other=wrong)
    row = dataclasses.replace(row, inexact_peers={"known": 0.02})
    assert set(Run(output, "abc").here([row])) == {"act/a, other"}


@pytest.mark.parametrize(
    ("without", "timed"), [("peers", [OURS]), ("torch", [OURS, REFERENCE, "jnp"])]
)
def test_peers_can_be_left_out(without, timed, output):
    row = dataclasses.replace(relu(), torch_contenders={"Torch": broken})
    assert Run(output, "abc", **{without: False}).here([row]) == {}
    assert list(results.read(output)["act/relu"]["contenders"]) == timed


@pytest.mark.slow
def test_a_crash_loses_only_its_table(output):
    assert Run(output, "abc").groups({"hinge": crash, "roi": one_row}) == ["hinge"]
    assert list(results.read(output)) == ["act/relu"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["xent/*"], "use --rows"), (["--rows", "none/*"], "no row matches 'none/*'")],
)
def test_an_unknown_name_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        __main__.main(arguments)
    assert message in capsys.readouterr().err


def test_a_slow_first_call_is_only_a_warm_up(monkeypatch):
    clock, costs = [0.0], itertools.chain([5.0], itertools.repeat(1e-5))
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def advance(seconds):
        clock[0] += seconds

    times = measure.milliseconds(
        {"op": lambda: advance(next(costs))}, lambda _: advance(2e-5), 1e-4
    )
    assert times["op"] < 0.02  # A single call, with its wait, would take 0.03.


@pytest.mark.parametrize(
    ("arguments", "groups"),
    [
        (["roi", "boxes"], [("roi", "roi/fpn"), ("boxes", "nms/classes")]),
        (["time", "roi", "--rows", "xent/l?m"], [("the rows", "roi/fpn", "xent/llm")]),
        (["--headline"], [("the rows", *tables.HEADLINE)]),
    ],
)
def test_the_command_chooses_rows(arguments, groups, monkeypatch):
    chosen = {}
    monkeypatch.setattr(run, "require_kernels", lambda: None)
    monkeypatch.setattr(Run, "groups", lambda _, groups: chosen.update(groups))
    __main__.main(arguments)
    assert list(chosen) == [name for name, *_ in groups]
    for name, *wanted in groups:
        assert set(wanted) <= {row.name for row in chosen[name]()}


@pytest.mark.parametrize("command", __main__.COMMANDS)
def test_each_command_has_its_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        __main__.main([command, "--help"])
    assert "usage: python -m benchmarks" in capsys.readouterr().out


def test_the_rows_for_workers_pickle():
    sent = [row for row in tables.select([], ["*"]) if row.needs_worker]
    assert [row.name for row in pickle.loads(pickle.dumps(sent))] == [row.name for row in sent]
    assert "conv/stem" in {row.name for row in sent}


@pytest.mark.slow
def test_a_worker_fills_the_cache_and_is_replaced_after_a_crash(tmp_path):
    with workers.Workers(1, tmp_path) as pool:
        assert pool.submit(functools.partial(os._exit, 3)).exception()
        assert cache.is_cold(tmp_path)
        assert pool.submit(os.getpid).result()[1] != os.getpid()
    assert not cache.is_cold(tmp_path)


@pytest.mark.parametrize("cold", [True, False])
def test_only_a_cold_compile_time_is_recorded(cold, output, monkeypatch):
    monkeypatch.setattr(cache, "is_cold", lambda folder: cold)
    Run(output, "abc", peers=False).here(one_row())
    assert (
        "compile_seconds" in results.read(output)["act/relu"]["contenders"][OURS]["both"]
    ) == cold


def test_large_workloads_compile_one_at_a_time(monkeypatch):
    threads, compile_ = set(), jax.stages.Lowered.compile

    def spied(lowered):
        threads.add(threading.current_thread())
        return compile_(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", spied)
    with measure.Compiler() as compiler:
        for classes in (8, 16):
            measure.Trial(linear_loss._workload(4, 8, classes), False, compiler)
    assert len(threads) == 1

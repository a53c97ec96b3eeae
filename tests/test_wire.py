"""What passes between a cluster and its ranks: no more than is needed, and no more than the receiver can hold."""

import resource
import sys
import warnings

import psutil
import pytest
import torch
from torch import nn

from lablib import RankError, rank
from lablib.runtime import host, output, wire


class Tagged(torch.Tensor):
    pass


def trip(value):
    return wire.loads(wire.dumps(value), torch.device("cpu"))


def held(x):
    return x.untyped_storage().nbytes() // x.itemsize


def noted(x):
    x.note = "kept"
    return x


VIEWS = {
    "slice": (lambda x: x[5, 3:5], 2),
    "column": (lambda x: x[:, 7], 100),
    "scalar": (lambda x: x[9, 9], 1),
    "empty": (lambda x: x[4:4], 0),
    "expanded": (lambda x: x[:3, 1:2].expand(3, 1000), 3),
    "transposed": (lambda x: x[2:4].T, 200),
    "windows": (lambda x: x[1, :10].unfold(0, 4, 1), 10),
    "conjugate": (lambda x: (x * 1j)[1, :2].conj(), 2),
    "negative": (lambda x: (x * 1j).conj().imag[1, 1], 1),
    "float8": (lambda x: x.to(torch.float8_e5m2)[1, :2], 2),
    "with a gradient": (lambda x: x.requires_grad_()[1, :2], 2),
    "parameter": (lambda x: nn.Parameter(x[1, :2]), 2),
    "subclass": (lambda x: noted(x.as_subclass(Tagged)[1, :2]), 2),
    "attribute": (lambda x: noted(x[1, :2]), 2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_takes_only_its_own_elements(name):
    make, elements = VIEWS[name]
    view = make(torch.arange(10_000.0).view(100, 100))
    got = trip(view)
    assert got.tolist() == view.tolist() and held(got) == elements
    assert (type(got), got.dtype, vars(got)) == (type(view), view.dtype, vars(view))
    assert got.requires_grad == view.requires_grad


def test_views_that_share_elements_still_do_and_others_part():
    x = torch.zeros(100, 100)
    a, b, far = trip([x[0, :4], x[0, 2:6], x[99, -2:]])
    a += 1
    assert b.tolist() == [1, 1, 0, 0] and (held(a), held(far)) == (6, 2)
    row, column = trip([x[1], x[:, 1]])
    row += 1
    assert column[:3].tolist() == [0, 1, 0]
    assert [held(column) for column in trip([x[:, 0], x[:, 1]])] == [100, 100]
    whole, part = trip([x, x[3, :2]])
    part += 1
    assert whole.sum() == 2
    storage, part = trip([x.untyped_storage(), x.view(torch.uint8)[3, :2]])
    assert part.untyped_storage().data_ptr() == storage._untyped_storage.data_ptr()


def test_tied_weights_and_other_kinds_of_tensor_arrive():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].weight = model[1].weight = nn.Parameter(torch.ones(100, 2)[:2])
    got, state, sparse, meta = trip(
        [model, model.state_dict(), torch.eye(2).to_sparse(), torch.empty(9, device="meta")[:2]]
    )
    assert got[0].weight is got[1].weight and held(got[0].weight) == 4
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr() == got[0].weight.data_ptr()
    assert sparse.to_dense().tolist() == [[1, 0], [0, 1]] and meta.is_meta


def test_views_are_trimmed_in_both_directions(two):
    assert two.run(held, torch.zeros(10_000)[:2]) == [2, 2]
    assert [held(x) for x in two.run(lambda: torch.zeros(10_000)[:2])] == [2, 2]


def test_a_result_that_the_owner_cannot_hold_is_refused_and_the_ranks_live_on(two, monkeypatch):
    two["kept"] = 7
    monkeypatch.setattr(host, "free_memory", lambda: 3_000_000)
    with pytest.raises(ValueError, match="no memory for a value of 4 MB"):
        two.run(lambda: torch.zeros(10**6 if rank() else 1))
    assert two["kept"] == [7, 7]


def allow(nbytes):
    """On a rank: let it grow by only so much. None lifts the limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    soft = hard if nbytes is None else psutil.Process().memory_info().vms + nbytes
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces `ulimit -v`")
@pytest.mark.parametrize("room", [20 << 20, 120 << 20], ids=["for nothing", "for one copy"])
def test_a_value_that_a_rank_cannot_hold_is_refused_and_the_ranks_live_on(clusters, room):
    cluster = clusters(1)
    pids = cluster.pids
    cluster["big"] = big = torch.zeros(100 << 20, dtype=torch.uint8)
    cluster.run(allow, room)
    try:
        with pytest.raises(RankError, match="no memory for a value of 105 MB"):
            cluster["second"] = big
        if room < big.nbytes:
            with pytest.raises(RankError, match="cannot leave the rank: there is no memory"):
                cluster["big"]
    finally:
        cluster.run(allow, None)
        cluster["big"] = None
    assert cluster.pids == pids


def test_long_exceptions_and_warnings_are_cut(two, capsys):
    def run():
        warnings.warn("w" * 10**7, stacklevel=1)
        error = KeyError("start" + "x" * 10**7)
        error.add_note("note\n" * 10**4)
        raise ValueError("y" * 10**7 + "end") from error

    with pytest.raises(RankError) as caught:
        two.run(run)
    text = str(caught.value)
    assert len(text) < 50_000 and len(capsys.readouterr().err) < 50_000
    assert "KeyError: 'startx" in text and "ValueError: yyy" in text and text.endswith("yend")


def test_a_display_is_cut_or_left_out():
    small = {"text/plain": "x", "text/html": "<b>x</b>"}, {"width": 3}
    assert output.bounded(*small) == small
    data, _ = output.bounded({"text/plain": "x" * 10**7, "text/html": "y" * 10**7}, {})
    assert list(data) == ["text/plain"] and len(data["text/plain"]) < 23_000
    assert "9,978,000 characters left out" in data["text/plain"] and "10 MB left out" in data["text/plain"]

import pytest
import torch
from recorded import colossalai_step_costs

from lablib import CommPattern, CommSpec, Layout, Mesh, calibrate, collective_time, get_comm_cost
from lablib.comm import LINKS, shared_memory
from lablib.sharding.calibration import CalibratedMesh, Sample
from lablib.transport.shared import LIMIT, has_mail

GATHER, SPLIT, ALL2ALL, ALLREDUCE, IDENTITY, REDUCESCATTER, GATHER_RS, *_ = CommPattern


@pytest.mark.parametrize(
    ("spec", "step", "forward", "backward"),
    [  # 4 ranks on axis 1, with alpha 10 and beta 1; the whole tensor is 8 x 8 x 2 = 128 bytes
        ("S1R", CommSpec(GATHER, 1, gather_dim=0), 30 + 96, 0),
        ("RR", CommSpec(SPLIT, 1, shard_dim=0), 0, 30 + 96),
        ("S1R", CommSpec(ALL2ALL, 1, gather_dim=0, shard_dim=1), 30 + 24, 30 + 24),
        ("RR+P1", CommSpec(ALLREDUCE, 1), 60 + 192, 0),
        ("S0R", CommSpec(IDENTITY, 1), 0, 60 + 96),
        ("RR+P1", CommSpec(REDUCESCATTER, 1, shard_dim=1), 30 + 96, 30 + 96),
        ("RS1", CommSpec(GATHER_RS, 1, gather_dim=-1), 30 + 96, 30 + 96),
        (
            "S01R",
            CommSpec(GATHER, (0, 1), gather_dim=0),
            70 + 112 * 3,
            0,
        ),  # at the worst alpha and the worst beta
        ("S2R", CommSpec(GATHER, 2, gather_dim=0), 0, 0),  # one rank has nobody to talk to
    ],
)
def test_the_ring_model_by_hand(spec, step, forward, backward):
    layout = Layout(Mesh((2, 4, 1), alpha=(5, 10, 99), beta=(3, 1, 99)), spec, (8, 8), dtype=torch.float16)
    assert get_comm_cost(layout, step) == {
        "forward": forward,
        "backward": backward,
        "total": forward + backward,
    }
    assert get_comm_cost(layout, step, forward_only=True) == {
        "forward": forward,
        "backward": 0,
        "total": forward,
    }


def test_the_fullest_rank_sets_the_pace():
    mesh, step = Mesh(4, alpha=0, beta=1), CommSpec(GATHER, 0, gather_dim=0)
    assert get_comm_cost(Layout(mesh, "S0", (5,)), step)["total"] == 3 * 2 * 4
    assert get_comm_cost(Layout(mesh, "S0", (5,), sizes={0: (0, 0, 5, 0)}), step)["total"] == 3 * 5 * 4


def test_colossalais_formulas_by_hand():
    def cost(spec, step):
        layout = Layout(Mesh(4, alpha=2, beta=0.5), spec, (8, 8))
        return tuple(get_comm_cost(layout, step, model="colossalai").values())[:2]

    assert cost("S0R", CommSpec(GATHER, 0, gather_dim=0)) == pytest.approx((26.1, 100))
    assert cost("RR", CommSpec(SPLIT, 0, shard_dim=0)) == pytest.approx((100, 26.1))
    assert cost("S0R", CommSpec(ALL2ALL, 0, gather_dim=0, shard_dim=1)) == pytest.approx((5.001, 5.001))
    assert cost("RR", CommSpec(ALLREDUCE, 0)) == pytest.approx((50.01, 0))


def test_every_case_recorded_from_colossalai():
    cases = colossalai_step_costs()
    assert len(cases) == 24
    for case in cases:
        mesh = Mesh(case["mesh_shape"], alpha=case["alpha"], beta=case["beta"])
        dims = {key: case[key] for key in ("gather_dim", "shard_dim")}
        step = CommSpec(CommPattern[case["pattern"]], case["mesh_axis"], **dims)
        layout = Layout(mesh, case["spec"], case["shape"])
        cost = get_comm_cost(layout, step, forward_only=case["forward_only"], model="colossalai")
        assert cost == pytest.approx(case["expected"], rel=1e-11), case


@pytest.mark.parametrize(
    ("spec", "make", "words"),
    [
        ("S01R", lambda: CommSpec(GATHER, 0, gather_dim=0), "only the last axes"),
        ("S0R", lambda: CommSpec(SPLIT, 0, shard_dim=1), "axis 0 is in use"),
        ("S0R", lambda: CommSpec(ALLREDUCE, 0), "axis 0 is in use"),
        ("RR", lambda: CommSpec(SPLIT, 2, shard_dim=1), "numbered 0 to 1"),
        ("RR", lambda: CommSpec(SPLIT, 0, shard_dim=2), "2 dimension"),
        ("S0R", lambda: CommSpec(ALL2ALL, 0, gather_dim=0, shard_dim=-2), "must differ"),
        ("S0R", lambda: CommSpec(GATHER, 0), "needs gather_dim"),
        ("RR", lambda: CommSpec(ALLREDUCE, 0, shard_dim=0), "takes no shard_dim"),
    ],
)
def test_a_step_that_cannot_apply_says_why(spec, make, words):
    with pytest.raises(ValueError, match=words):
        get_comm_cost(Layout(Mesh((2, 2)), spec, (4, 4)), make())


def test_presets():
    mesh = Mesh((2, 8), links=("infiniband", "nvlink"))
    assert mesh.alpha == (LINKS["infiniband"].alpha, LINKS["nvlink"].alpha) and mesh.beta[0] == 1 / 50e9
    for bad in {"links": "wifi"}, {"links": "pcie", "alpha": 1}, {"links": ("pcie",)}:
        with pytest.raises(ValueError, match="nvlink"):
            Mesh((2, 2), **bad)


def test_the_fit_recovers_each_collectives_own_link():
    truth = {"all_reduce": Mesh(4, alpha=1e-4, beta=2e-9), "all_to_all": Mesh(4, alpha=3e-5, beta=7e-9)}
    samples = [
        Sample(op, 0, n, collective_time(op, n, m[0])) for op, m in truth.items() for n in (1e3, 1e5, 1e8)
    ]
    fitted = CalibratedMesh(Mesh(4), samples)
    for op, mesh in truth.items():
        assert fitted.link(0, op) == pytest.approx(mesh.link(0, op))
        assert collective_time(op, 5e6, fitted[0]) == pytest.approx(collective_time(op, 5e6, mesh[0]))
    assert fitted.alpha == pytest.approx((1e-4,))


def test_each_path_has_its_own_fit_and_a_message_is_priced_on_the_one_that_it_takes():
    gloo, short_cut = Mesh(2, alpha=1e-4, beta=2e-9), Mesh(2, alpha=5e-6, beta=1e-10)
    samples = [
        Sample("all_reduce", 0, n, collective_time("all_reduce", n, mesh[0]), mesh is short_cut)
        for mesh in (gloo, short_cut)
        for n in (1e3, 1e5)
    ]
    fitted = CalibratedMesh(Mesh(2), samples)
    for nbytes, path in (LIMIT, short_cut), (LIMIT + 1, gloo):
        expected = collective_time("all_reduce", nbytes, path[0])
        assert collective_time("all_reduce", nbytes, fitted[0]) == pytest.approx(expected)


def test_calibration_measures_every_collective_on_every_axis(four):
    options = {"sizes": (1024, 4096), "repeats": 1}
    mesh = calibrate(Mesh(dp=2, pp=1, tp=2), cluster=four, **options)
    assert (
        mesh.names == ("dp", "pp", "tp") and len(mesh.fits) == 8 and {s.axis for s in mesh.samples} == {0, 2}
    )
    assert len(mesh.shared_fits) == 8 * four.run(has_mail)[0]
    assert four.run(lambda: shared_memory(False)(calibrate)(Mesh(4), **options).shared_fits) == [()] * 4
    assert all(sample.seconds > 0 for sample in mesh.samples)
    assert len(set(four.run(calibrate, Mesh(4), **options))) == 1  # on ranks, all get the same mesh
    assert calibrate(Mesh()).alpha == Mesh().alpha
    with pytest.raises(ValueError, match=r"start Cluster\(7\)"):
        calibrate(Mesh(7))

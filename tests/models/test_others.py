import pytest

from simdist import ScenarioError
from simdist.models.catalog import MODELS
from simdist.models.fully_connected import Mlp
from simdist.models.layer import Exchange, LayerConfig
from simdist.models.locally_connected import Region

SPEECH, IMAGE, LSTM = (MODELS[name] for name in ("distbelief-speech", "distbelief-image", "lstm-lm"))


def exchanges(steps):
    return [(step.op, step.size_bytes) for step in steps if isinstance(step, Exchange)]


def own_parameters(layers):
    return sum(tensor.size for layer in layers for tensor in layer.tensors)


def test_distbelief_nets_have_their_published_sizes():
    assert SPEECH.parameters(LayerConfig(1)) == pytest.approx(42e6, rel=0.01)
    assert IMAGE.parameters(LayerConfig(1, tensor=81)) == pytest.approx(1.7e9, rel=0.01)


@pytest.mark.parametrize("model", [SPEECH, IMAGE])
def test_one_machine_exchanges_nothing(model):
    assert not [
        swap for layer in model.layers(LayerConfig(8)) for swap in exchanges(layer.forward + layer.backward)
    ]


def test_a_split_mlp_gathers_each_hidden_layer_and_sums_its_gradient():
    first, second = Mlp((10, 100, 7)).layers(LayerConfig(micro_batch=8, tensor=3))
    assert [tensor.shape for tensor in first.tensors + second.tensors] == [(34, 10), (34,), (3, 100), (3,)]
    assert exchanges(first.forward + first.backward) == []
    assert exchanges(second.forward) == [("all_gather", 8 * 100 * 4)]
    assert exchanges(second.backward) == [("reduce_scatter", 8 * 100 * 4)]


@pytest.mark.parametrize(("model", "machines"), [(Mlp((10, 4, 2)), 5), (IMAGE, 10_000)])
def test_more_machines_than_units_is_refused(model, machines):
    with pytest.raises(ScenarioError, match=rf"parallel\.tensor: .*{machines}"):
        model.layers(LayerConfig(1, tensor=machines))


def test_a_regions_border_is_the_ring_around_it():
    assert Region.of(90, machines=9).border(window=5) == 34 * 34 - 30 * 30
    assert Region.of(90, machines=5).border(window=5) == 4 * 90  # strips have neighbours on two sides


def test_the_image_net_divides_its_weights_but_its_borders_shrink_slower():
    def traffic(layers):
        return sum(size for layer in layers[:-1] for _, size in exchanges(layer.forward))

    nine, eighty_one = (IMAGE.layers(LayerConfig(1, tensor=machines)) for machines in (9, 81))
    assert own_parameters(nine) == pytest.approx(1.7e9 / 9, rel=0.06)
    assert 2 < traffic(nine) / traffic(eighty_one) < 3  # a perimeter, plus its corners


def test_the_lstm_does_six_flops_per_weight_and_token():
    embedding, *rest = LSTM.layers(LayerConfig(micro_batch=16, seq_len=20))
    assert embedding.tensors[0].rows_used == 320
    flops = sum(step.flops for layer in rest for step in layer.forward + layer.backward)
    assert flops == pytest.approx(6 * 320 * own_parameters(rest), rel=0.002)


def test_the_lstm_holds_three_copies_of_its_logits_at_the_peak():
    head = LSTM.layers(LayerConfig(micro_batch=128, seq_len=35))[-1]
    assert head.memory.forward.peak["logits"] == pytest.approx(3 * 128 * 35 * 200_000 * 4, rel=0.01)


def test_an_endless_unroll_is_refused():
    with pytest.raises(ScenarioError, match=r"training\.seq_len"):
        LSTM.layers(LayerConfig(micro_batch=1, seq_len=10**9))

"""The finding of each illustration in `scenarios/`."""

from itertools import pairwise

import pytest

from simdist import explain, predict, scaling_curve
from simdist.units import parse_rate


def example(name, **changes):
    return {"include": name} | {key.replace("__", "."): v for key, v in changes.items()}


def fix(found, words):
    return next(one for one in found.fixes if words in one.action)


def rates(name, first, second, gpus):
    curve = scaling_curve(name, gpus, compare=True)
    return curve.set_index([f"compare.{first}", f"compare.{second}", "gpus"]).samples_per_s.sort_index()


def test_the_detector_loses_to_four_separate_things_and_to_its_first_server():
    found = explain("slow-detector")
    alone, one_worker, whole = found.references
    assert whole.step_s > 2 * alone.step_s
    assert one_worker.name == "one worker and one server" and one_worker.step_s > 1.3 * alone.step_s
    assert found.limit.resource == "the network card on a server's node" and found.limit.busy > 0.9
    shares = {(part.cause, part.resource): part.seconds / whole.step_s for part in found.parts}
    assert shares["input", "the input loader"] > 0.1
    assert shares["input", "the network card"] > 0.01  # the samples that are fed by RPC
    assert shares["host", "one process launching several GPUs' kernels"] > 0.02
    # The server's card hides the other three, so that mending any of them alone gains next to nothing.
    assert fix(found, "25 Gb/s").gain > 0.15
    assert all(fix(found, words).gain < 0.05 for words in ("input pipeline", "RPC", "in-graph master"))
    cards, *uncovered = found.after_hardware
    assert "input pipeline" in uncovered[0].action and 1 + uncovered[0].gain > 1.3 * (1 + cards.gain)


def test_the_tiny_model_has_several_candidates_and_a_measurement_that_parts_them():
    found = explain("tiny-on-16-k80s")
    on_eight, on_sixteen = found.diagnoses
    assert not on_eight.candidates and on_sixteen.expected_samples_per_s > 170_000
    standing = [one.name for one in on_sixteen.candidates if one.likelihood in ("likely", "possible")]
    assert {"the other job on ranks 0–7", "copies past CUDA's limit of eight peers"} <= set(standing)
    assert "all GPUs" not in standing
    assert any(
        max(pair) > 1.5 * min(pair)
        for one in on_sixteen.experiments
        for pair in [[one.samples_per_s[name] for name in standing[:2]]]
    )


def test_more_titan_x_boxes_pay_on_infiniband_and_not_on_the_cloud_link():
    rate = rates("titan-x-boxes", "link", "model", [8, 32])
    for model in ("ResNet-50", "VGG-16"):
        assert rate["100 Gb InfiniBand", model, 32] > 3.6 * rate["100 Gb InfiniBand", model, 8]
        assert rate["noisy 1 Gb cloud", model, 32] < 0.6 * rate["noisy 1 Gb cloud", model, 8]


def test_vgg_needs_more_bandwidth_than_resnet_before_the_network_stops_mattering():
    def enough(model):
        on_infiniband = example("titan-x-boxes", model=model, cluster__network={"kind": "infiniband"})
        need = next(one for one in explain(on_infiniband, efficiency=0.8).needs if "stops" in one.subject)
        return parse_rate(need.changes["cluster.network.bandwidth"]) * 8e-9

    assert 1 < enough("resnet50") < enough("vgg16") < 100


def test_distbelief_speech_peaks_early_and_the_image_net_has_diminishing_returns():
    def speedups(model):
        sizes = (1, 2, 4, 8, 16, 32, 64, 81)
        runs = (example("distbelief", model=model, cluster__nodes=n, parallel__tensor=n) for n in sizes)
        rate = dict(zip(sizes, (predict(run).samples_per_s for run in runs), strict=True))
        return {size: rate[size] / rate[1] for size in sizes}

    speech, image = speedups("distbelief-speech"), speedups("distbelief-image")
    peak = max(speech, key=speech.get)
    assert 4 <= peak <= 16 and speech[peak] < 4 and speech[81] < 0.6 * speech[peak]
    assert all(image[a] < image[b] and image[a] / a > image[b] / b for a, b in pairwise(image))
    assert 12 < image[81] < 81 / 2
    assert (
        f"parallelism to {peak},"
        in next(one for one in explain("distbelief").fixes if one.kind == "setting").action
    )


def test_twelve_gtx_680s_match_many_cpu_machines_on_the_image_net():
    on_gpus = predict("gtx680-image-net")
    on_cpus = predict(example("distbelief", model="distbelief-image", cluster__nodes=16, parallel__tensor=16))
    assert on_gpus.fits and on_gpus.samples_per_s > on_cpus.samples_per_s


def test_resnet_152_outgrew_its_four_servers_and_inception_did_not():
    inception, resnet = (explain(f"tf-k80-{name}", against=32) for name in ("inception3", "resnet152"))
    assert inception.healthy and not resnet.healthy
    assert resnet.difference.parts[0].resource == "the network card on a server's node"
    assert fix(resnet, "over 8 servers").gain > 0.1


def test_on_10_gb_ethernet_fewer_bytes_help_more_than_rdma():
    rate = rates("10gbe", "gradients", "model", [8])
    for model in ("VGG-16", "speech"):
        plain, rdma, half, bit, blocks = (
            rate[name, model, 8] for name in ("gRPC", "RDMA", "16-bit", "1-bit", "block momentum")
        )
        assert plain < rdma < 1.3 * plain and 1.4 * plain < min(half, bit) and max(half, bit) < blocks


def test_shards_beat_replicas_and_overlap_pays_only_once_the_server_is_not_the_limit():
    rate = rates("servers", "servers", "overlap", [8])
    one, replicas, shards = (rate[name] for name in ("one", "four replicas", "four shards"))
    assert (one < replicas).all() and (replicas < shards).all()
    assert 1 < one["with", 8] / one["without", 8] < 1.15 < shards["with", 8] / shards["without", 8]


def test_the_language_model_fits_in_each_of_three_ways():
    found = explain("lm-out-of-memory")
    smaller, shorter, two = (
        fix(found, words) for words in ("micro-batches of 64", "Shorten", "among 2 GPUs")
    )
    assert not found.prediction.fits and all(one.prediction.fits for one in found.fixes)
    assert (smaller.kind, shorter.kind, two.kind) == ("setting", "mathematics", "hardware")
    assert -0.1 < min(smaller.gain, shorter.gain) <= max(smaller.gain, shorter.gain) < 0 < 0.5 < two.gain


def test_alexnet_waits_for_its_loader_and_not_for_its_gradients():
    found = explain("alexnet-starved", against=1)
    assert found.prediction.samples_per_s == pytest.approx(1400, rel=0.01)
    assert found.difference.before.samples_per_s == pytest.approx(1400, rel=0.01)
    assert (found.limit.resource, round(found.limit.busy, 2)) == ("the input loader", 1.0)
    assert found.prediction.breakdown_s["gradient_sync"] < 0.05 * found.prediction.step_s
    assert "input.samples_per_s" in found.fixes[0].changes and found.fixes[0].gain > 3

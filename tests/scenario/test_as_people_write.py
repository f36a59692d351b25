import pytest

import simdist
from simdist.models.profile import read_profile
from simdist.studies.validate.runs import read_runs


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        (tmp_path / "file").write_text(text, encoding="utf-8")
        return tmp_path / "file"

    return saved


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ("cluster.network.bandwidth: 12,5 Gb/s", "cluster.network.bandwidth: 12.5 Gb/s"),
        ("cluster.network: {bandwidth: 12,5 Gb/s}", "cluster.network.bandwidth: 12.5 Gb/s"),
        ("cluster.network.bandwidth: 10 000 Mb/s", "cluster.network.bandwidth: 10 Gb/s"),
        ("baselines: [{step_s: 1,25}]", "baselines: [{step_s: 1.25}]"),
        ("cluster.slow_gpus: {3: 0,5,4: 1}", "cluster.slow_gpus: {3: 0.5, 4: 1}"),
        ("cluster.shared_gpus: [1,2,100]", "cluster.shared_gpus: [1, 2, 100]"),
        ("input.samples_per_s: 1.250,5", "input.samples_per_s: 1250.5"),
        ("input.samples_per_s: 1,250,000", "input.samples_per_s: 1250000"),
        ("training: {precision: BFloat16, optimizer: AdamW}", "training: {precision: bf16, optimizer: adam}"),
    ],
)
def test_a_scenario_reads_like_the_clean_one(saved, written, clean):
    start = "model: vgg16\ncluster.gpu: t4\n"
    fenced = simdist.override(saved(f"```yaml\n{start}{written}\n```\n"), {})
    assert fenced == simdist.override(saved(start + clean), {})


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("model: vgg16\nbaselines: [{samples_per_s: 1,250}]", "1,250"),
        ("model: vgg16\ncluster.network.bandwidth: 1,000 Mb/s", "1000 Mb/s"),
        ("model.mlp: [440, 2,560, 10]", "2560"),
        ("model.mlp: [440,1,024]", "1024"),
        ("model: BERT", "bert-base or bert-large"),
    ],
)
def test_what_has_two_readings_is_refused(saved, written, cause):
    with pytest.raises(simdist.ScenarioError, match=cause):
        simdist.predict(saved(f"cluster.gpu: t4\n{written}"))


def test_names_as_on_the_box_resolve_to_the_built_in_ones():
    written = {"model": "Alex-Net", "cluster": {"preset": "DGX A100", "gpu": "A100 SXM4 40GB"}}
    clean = {"model": "alexnet", "cluster": {"preset": "dgx-a100", "gpu": "a100-40gb-sxm"}}
    assert simdist.predict(written).step_s == simdist.predict(clean).step_s


def test_a_table_of_runs_from_a_european_spreadsheet(saved):
    header = "Cluster.GPU;Training.Micro-Batch;cluster. network. bandwidth;measured.step_s"
    [run] = read_runs(saved(f'Runs; "the 19 inch rack\n{header}\n4090;1.024;12,5 Gb/s;0,25'))
    clean = {"cluster.gpu": "4090", "training.micro_batch": 1024, "cluster.network.bandwidth": "12.5 Gb/s"}
    assert (run.values, run.step_s) == (clean, 0.25)


@pytest.mark.parametrize("row", ["1.000 Mb/s;0,5;0,25", "1,000 Mb/s;0.5;0.25", "1 Gb/s;1.500;2"])
def test_a_table_does_not_guess_at_thousands(saved, row):
    with pytest.raises(simdist.ScenarioError, match=r":2: .* may mean 1[05]00"):
        read_runs(saved(f"cluster.network.bandwidth;input.samples_per_s;measured.step_s\n{row}"))


def test_a_profile_with_a_commented_header_and_names_that_look_like_numbers(saved):
    header = "# Forward-s;backward_s;param_bytes;output_bytes;batch;name;precision"
    profile = read_profile(saved(f"{header}\n0,5;1;1.200;64;8;4.0;BFloat16"))
    assert (profile.timings[8][0][2:5], profile.precision) == ((0.5, 1, 1200), "bf16")

import pytest

from simdist import ScenarioError, predict


def model_name(spelling):
    return predict({"model": spelling, "cluster": "dgx-h100"}).scenario.model.name


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("ResNet-50", "resnet50"),
        ("Inception v3", "inception3"),
        ("GPT-3", "gpt3-175b"),
        ("Llama-3-8B", "llama3-8b"),
        ("Meta-Llama-3.1-70B-Instruct", "llama3-70b"),
        ("Llama-2-7b-chat-hf", "llama2-7b"),
        ("bert-base-uncased", "bert-base"),
        ("Mixtral-8x7B-Instruct-v0.1", "mixtral-8x7b"),
        ("microsoft/resnet-50", "resnet50"),
    ],
)
def test_usual_spellings_name_a_built_in_model(spelling, name):
    assert model_name(spelling) == name


@pytest.mark.parametrize("spelling", ["Llama-3-18B", "Qwen3-17B", "bert-base-cased", "gpt2-large"])
def test_a_model_of_another_shape_is_not_taken_for_one(spelling):
    with pytest.raises(ScenarioError) as caught:
        model_name(spelling)
    assert [problem.key for problem in caught.value.problems] == ["model.name"]

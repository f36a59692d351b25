"""Training data, counted by a tokenizer that makes one token of each word."""

import gzip
import json
import tracemalloc

import pytest

from simdist import ScenarioError, import_files, predict
from simdist.importing.dataset import records

tokenizers = pytest.importorskip("tokenizers")

CONFIG = {"model_type": "gpt2", "n_layer": 2}
TEMPLATE = (
    "{{ bos_token }} {% if tools %}tools {% endif %}{% for one in messages %}"
    "{% if one.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('no such role') }}{% endif %}"
    "{{ one.role }} {% generation %}{{ one.content }}{% endgeneration %} {{ eos_token }} {% endfor %}"
)
USER, ASSISTANT = {"role": "user", "content": "a b c"}, {"role": "assistant", "content": "d e"}
LONGER = {"role": "assistant", "content": "d e f g"}
CHAT = 1 + (3 + 2) + (2 + 2)


def model_files(template=TEMPLATE):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<s>": 1}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    words.enable_truncation(4)  # as some are saved
    words.enable_padding(length=4)
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    return {
        "config.json": json.dumps(CONFIG),
        "tokenizer.json": words.to_str(),
        "tokenizer_config.json": json.dumps(settings),
    }


def saved(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return {"model.hf_config": str(folder)}


@pytest.fixture
def model(tmp_path):
    return saved(tmp_path / "model", model_files())


@pytest.fixture
def data(tmp_path):
    def write(*samples):
        (path := tmp_path / "data.jsonl").write_text("".join(json.dumps(one) + "\n" for one in samples))
        return path

    return write


def read(path, keys=None):
    return import_files(path, keys).files[path]


def refusal(path, keys=None):
    with pytest.raises(ScenarioError) as caught:
        import_files(path, keys)
    assert path.name in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("sample", "length"),
    [
        ({"text": "a b c d e f"}, 8),
        ({"text": "a b </s>"}, 4),
        ({"text": "a \ud83d"}, 4),
        ({"prompt": "a b ", "completion": "c"}, 5),
        ({"messages": [USER, ASSISTANT], "prompt": "a b c"}, CHAT),
        ({"messages": [USER, ASSISTANT], "tools": '[{"name": "f"}]'}, CHAT + 1),
        ({"messages": [USER | {"content": [{"type": "text", "text": "a b c"}]}, ASSISTANT]}, CHAT),
        ({"prompt": [USER], "completion": [ASSISTANT]}, CHAT),
        ({"conversations": [{"from": "human", "value": "a b c"}, {"from": "gpt", "value": "d e"}]}, CHAT),
        ({"conversations": [USER, ASSISTANT], "system": "s"}, CHAT + 3),
        ({"instruction": "a b", "input": "c", "output": "d e"}, CHAT),
        ({"instruction": "a b c", "input": "", "output": "d e", "history": [["x", "y"]]}, CHAT + 6),
        ({"question": "a b c", "answer": "d e"}, CHAT),
        ({"prompt": "a ", "chosen": "b", "rejected": "b c d"}, 6),
        ({"chosen": "a b c", "rejected": "a"}, 5),
        ({"prompt": [USER], "chosen": [LONGER], "rejected": [ASSISTANT]}, CHAT + 2),
        ({"prompt": "a b c", "chosen": [USER, ASSISTANT], "rejected": [USER, LONGER]}, CHAT + 2),
        ({"conversations": [USER], "chosen": {"from": "gpt", "value": "d e"}, "rejected": ASSISTANT}, CHAT),
        ({"instruction": "a b c", "chosen": "d e", "rejected": "d"}, CHAT),
        ({"input_ids": [5, 6, 7], "text": "a"}, 3),
        ({"input_ids": [5, 6, 7, 0, 0], "attention_mask": [1, 1, 1, 0, 0]}, 5),  # padding is computed too
    ],
)
def test_each_layout_is_counted(sample, length, data, model):
    assert list(read(data(sample), model).lengths) == [length]


def test_the_lengths_go_beside_a_scenario_that_predicts(data, model, tmp_path):
    path = data(*({"text": "a " * words} for words in (8, 1, 3, 98)), {"text": ""})
    imported = import_files([path, tmp_path / "model" / "config.json"], {"cluster.gpu": "t4"})
    facts = imported.files[path].facts
    figures = [facts[name] for name in ("samples", "mean_tokens", "median_tokens", "longest_tokens")]
    assert figures == [4, 29.5, 7.5, 100]
    written = imported.write(tmp_path / "out" / "job.yaml")
    assert written.problems == ()
    scenario = predict(written.paths[0]).scenario
    assert scenario.training.lengths == str(written.paths[1])
    assert written.paths[1].read_text() == "10\n3\n5\n100\n"
    assert scenario.run is None or scenario.run.dataset_samples is None


def test_epochs_get_their_samples_unless_the_user_says(data):
    path = data({"input_ids": [1]}, {"input_ids": [1, 2]})
    assert import_files(path, {"run.epochs": 3}).merged.values["run.dataset_samples"] == 2
    given = {"run.epochs": 3, "run.dataset_samples": 5000}
    assert import_files(path, given).merged.values["run.dataset_samples"] == 5000


@pytest.mark.parametrize("chunk", [1, 7, 2**20])
@pytest.mark.parametrize(
    "save",
    [
        lambda samples: json.dumps(samples, indent=2).encode(),
        lambda samples: json.dumps(samples, ensure_ascii=False).encode("utf-16"),
        lambda samples: "\r\n\r\n".join(map(json.dumps, samples)).encode("utf-8-sig"),
        lambda samples: gzip.compress("\n".join(map(json.dumps, samples)).encode()),
    ],
)
def test_however_it_is_saved_and_wherever_a_chunk_ends(save, chunk, model, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    samples = [{"text": '[é] "}😀 ' * n, "ok": False, "score": -1.5e-7} for n in range(1, 6)]
    (path := tmp_path / "data").write_bytes(save(samples))
    assert list(read(path, model).lengths) == [4, 6, 8, 10, 12]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"text": "a"}\n{"text": "b\n' + b'{"text": "c"}\n' * 3, "line 2"),
        (b'{"text": "a"}\n{"text": "b', "cut short"),
        (b'{"text": "a"}\n{"text": "b",}\n', "not valid JSON at line 2"),
        (b'[{"text": "a"},\n', "cut short"),
        (gzip.compress(b'{"text": "a"}\n' * 200_000)[:-9], "cut short"),
        (b'{"text": "caf\xe9"}\n', "UTF-8"),
        (b'{"text": "a"}\n{"text": null}\n', "sample 2"),
        (b'{"text": ["a"]}\n', "sample 1"),
        (b'{"messages": ["a"]}\n', "role"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}\n', "no such role"),
        (b'{"text": ""}\n', "empty"),
        (b'{"title": "a"}\n{"title": "b"}\n', "input_ids"),
    ],
    ids=range(12),
)
def test_a_fault_is_named(content, cause, model, tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(content)
    assert cause in refusal(path, model)


def test_a_file_is_not_held_whole(data):
    path = data(*[{"input_ids": [1, 2], "source": "x" * 10_000}] * 4000)
    tracemalloc.start()
    try:
        assert read(path).facts["tokens"] == 8000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_what_is_only_estimated_is_said(data, model, tmp_path):
    pair = data({"chosen": "a", "rejected": "b"})
    assert "training.objective" in read(pair, model).warnings[0]
    assert not read(pair, model | {"training.objective": "dpo"}).warnings
    assert "images" in read(data({"text": "a", "images": ["a.png"]}), model).warnings[0]
    bare = saved(tmp_path / "bare", model_files(template=None))
    assert "template" in read(data({"messages": [USER]}), bare).warnings[0]


def test_the_tokenizer_comes_from_the_hub_once(data, hub, tmp_path):
    hub.models["Qwen/Qwen3-8B"] = model_files(template=None) | {"chat_template.jinja": TEMPLATE}
    path = data({"messages": [USER, ASSISTANT]})
    assert list(read(path, {"model": "qwen3-8b"}).lengths) == [CHAT]
    hub.requests.clear()
    copy = saved(tmp_path / "copy", {"config.json": json.dumps(CONFIG | {"_name_or_path": "Qwen/Qwen3-8B"})})
    assert list(read(path, copy).lengths) == [CHAT]
    assert not hub.requests


def test_a_linked_config_has_the_tokenizer_beside_the_link(data, model, tmp_path):
    (link := tmp_path / "model" / "config.json").rename(tmp_path / "blob")
    link.symlink_to(tmp_path / "blob")
    path = data({"text": "a"})
    assert list(import_files([link, path]).files[path].lengths) == [3]


def test_a_tokenizer_that_cannot_be_had_names_the_way_round(data, hub, tmp_path):
    hub.models["meta-llama/Meta-Llama-3-8B"] = (401, "GatedRepo")
    path = data({"text": "a"})
    assert "gated" in refusal(path, {"model": "llama3-8b"})
    without = saved(tmp_path / "without", {"config.json": json.dumps(CONFIG)})
    damaged = saved(tmp_path / "damaged", model_files() | {"tokenizer.json": "{}"})
    for keys in ({}, {"model": "llama3-8b"}, {"model": "resnet50"}, without, damaged):
        assert "model.hf_config to a local folder" in refusal(path, keys)


def test_a_template_cannot_reach_python(data, tmp_path):
    keys = saved(tmp_path / "model", model_files("{{ messages.__class__.__name__ }}"))
    assert "unsafe" in refusal(data({"messages": [USER]}), keys)


def test_a_chat_is_as_long_as_transformers_makes_it(data, model):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=f"{model['model.hf_config']}/tokenizer.json", chat_template=TEMPLATE, bos_token="<s>"
    )
    chat = [USER, ASSISTANT, USER, LONGER]
    text = theirs.apply_chat_template(chat, tokenize=False, eos_token="</s>")
    assert list(read(data({"messages": chat}), model).lengths) == [len(text.split())]

"""lm-evaluation-harness gets from the server what it gets from transformers."""

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = {
    "A boat that takes people across a river is called a": ["ferry", "tractor", "loaf of bread"],
    "Água congela a zero graus. In English, water turns to": ["ice", "warm sand 🦊"],
    "The harbour was quiet, and the tide was going out. " * 9 + "So the water was": ["low", "high"],
    "def double(x):\n    return x *": ["2", "[]\n\n"],
}


@pytest.mark.parametrize("batch_size", [1, 4])
def test_each_choices_likelihood_is_that_of_the_hf_back_end(
    server, built, smol_folder, tmp_path, monkeypatch, batch_size
):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager
    from transformers import AutoTokenizer

    rows = [{"question": text, "choices": choices} for text, choices in QUESTIONS.items()]
    task = {
        "task": "boats",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": lambda _: 0,
        "metric_list": [{"metric": "acc"}],
    }

    def answers(back_end, **settings):
        found = lm_eval.simple_evaluate(
            back_end,
            settings,
            [dict(task)],
            batch_size=batch_size,
            device="cpu",
            bootstrap_iters=0,
            task_manager=TaskManager(include_defaults=False),
        )
        return [pair for sample in found["samples"]["boats"] for pair in sample["filtered_resps"]]

    model, folder = server.create(built(SMOL, "F16")), str(smol_folder)
    ours = answers(
        "local-completions", model=model, base_url=f"{server.url}/v1/completions", tokenizer=folder
    )
    theirs, tokenizer = (
        answers("hf", pretrained=folder, dtype="float32"),
        AutoTokenizer.from_pretrained(folder),
    )
    lengths = [len(tokenizer.encode(f" {c}")) for choices in QUESTIONS.values() for c in choices]
    errors = [abs(a[0] - b[0]) / n for a, b, n in zip(ours, theirs, lengths, strict=True)]
    print("the largest error for a token:", max(errors))
    assert max(errors) < 0.05
    assert [a[1] for a in ours] == [b[1] for b in theirs] and any(a[1] for a in ours)

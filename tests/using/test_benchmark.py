from benchmarks import predict


def test_both_sides_of_the_benchmark_give_the_same_answers(llama, tmp_path, monkeypatch):
    rows = "".join(f"Question {n}?,{'ab'[n % 2]}\n" for n in range(8))
    (tmp_path / "banking77_train.csv").write_text("text,category\n" + rows)
    monkeypatch.setattr(predict, "TRAINING_STEPS", 2)
    monkeypatch.setattr(predict, "BATCH_SIZE", 2)
    monkeypatch.setattr(predict, "CAP", 3)
    monkeypatch.setattr(predict, "STORY_CAP", 3)
    args = ["--model", llama, "--data", str(tmp_path), "--rows", "3", "--batch-sizes", "2"]
    assert predict.main(args) == {"same": 3, "matches": (0, 0)}

"""Data sets of texts, conversations and images, for calibration and `eval`."""

import base64
import io
import json

import nybble
import pyarrow
import pytest
import torch
import transformers
from nybble._measure import texts
from nybble._measure.texts import Amount
from nybble._quantize import samples
from PIL import Image
from pyarrow import parquet

from support import add_tokenizer, llama, logits, run, save_llava

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ '!' if m.name is defined }}</>{% endfor %}"
CHATS = [
    [
        {"role": "user", "content": f'What is "{n}" + {n}?\n\u2028'},
        {"role": "assistant", "content": "It is " + "so " * n} | ({"name": "a"} if n == 3 else {}),
    ]
    for n in range(9)
]
ALL = Amount(10**6, 512)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    llama().save_pretrained(folder := add_tokenizer(tmp_path_factory.mktemp("model")))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def tokens_in(path, model, amount=ALL):
    return [window.tolist() for window in texts.from_file(path, model, amount)]


def lines(records, end="\n"):
    return end.join(json.dumps(record, ensure_ascii=False) for record in records).encode()


def as_parquet(records):
    parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO(), row_group_size=4)
    return file.getvalue()


MESSAGES = [{"id": 1, "messages": chat} for chat in CHATS]
FILES = {
    "plain.jsonl": lines(MESSAGES) + b"\n",
    "notepad.JSONL": b"\xef\xbb\xbf\r\n" + lines(MESSAGES, "\r\n \r\n\r\n") + b"\r\n\r\n",
    "lines.json": lines(MESSAGES),
    "lines.txt": lines(MESSAGES),
    "bare.jsonl": lines(CHATS),
    "array.json": json.dumps(MESSAGES).encode(),
    "indented.json": b"\xef\xbb\xbf" + json.dumps(MESSAGES, indent=2).replace("\n", "\r\n").encode(),
    "table.parquet": as_parquet(MESSAGES),
}


@pytest.mark.parametrize("name", FILES)
def test_a_chat_file_gives_the_templates_tokens(name, model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    expected = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in CHATS]
    for key in name, "plain.jsonl":
        (tmp_path / key).write_bytes(FILES[key])
    found = tokens_in(tmp_path / name, model)
    assert sorted(found) == sorted(expected)
    assert expected != found == tokens_in(tmp_path / "plain.jsonl", model)
    assert found != tokens_in(tmp_path / name, model, ALL._replace(seed=1))


def test_sharegpt_and_texts_and_their_windows(model, tmp_path):
    tokenizer, file = transformers.AutoTokenizer.from_pretrained(model.name_or_path), tmp_path / "a.jsonl"
    turns = [
        {"from": who, "value": one["content"]} for who, one in zip(("Human", "gpt"), CHATS[8], strict=True)
    ]
    file.write_bytes(lines([{"conversations": turns}]))
    whole = tokenizer.apply_chat_template(CHATS[8], return_dict=False)
    assert tokens_in(file, model) == [whole]
    assert tokens_in(file, model, Amount(45, 20)) == [whole[:20], whole[20:40], whole[40:45]]
    file.write_bytes(lines([{"text": "One two."}, {"text": ""}, {"text": None}]))
    assert tokens_in(file, model) == [tokenizer("One two.").input_ids]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            lines([{"question": "a", "answer": "b"}] * 2),
            "line 1: expected one of the fields .* found question, answer",
        ),
        (b'{"text": "ab"}\n\n{"text": "cut', "line 3, column 10: expected JSON"),
        (lines([{"messages": [{"speaker": "a"}]}]), "expected a message with role .* found speaker"),
        (lines([{"messages": "Hello"}]), "expected a list of messages as messages, found a str"),
        (lines([[{"role": "user", "content": [{"type": "audio"}]}]]), "found audio"),
        (lines([{"text": "a", "image": "https://example.org/a.png"}]), "found the address"),
        (lines([{"text": "a", "image": "absent.png"}]), "cannot read an image"),
        ('{"text": "ab"}'.encode("utf-16"), "expected UTF-8"),
        (b"", "found none among 0"),
        (FILES["table.parquet"][:-9], "expected a whole Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_named(contents, message, model, tmp_path):
    (file := tmp_path / "data.jsonl").write_bytes(contents)
    with pytest.raises(nybble.Error, match=r"data\.jsonl: .*" + message.replace("line 1", "line [12]")):
        tokens_in(file, model)


def test_conversations_that_share_a_row_do_not_see_each_other(model):
    (row,) = samples.given_inputs(model, samples.Data(CHATS), 10**6, [])
    alone = [model(ids[None]).logits for ids in texts.from_records(texts.Records.of(CHATS), model, ALL)]
    torch.testing.assert_close(model(**row, use_cache=False).logits, torch.cat(alone, 1), atol=0.04, rtol=0)


def test_the_commands_and_python_take_conversations(model, tmp_path, capfd):
    (file := tmp_path / "chat.jsonl").write_bytes(FILES["notepad.JSONL"])
    options = ["--text", file, "--tokens", 300, "--context", 64, "--seed", 5]
    source, out = model.name_or_path, tmp_path / "out"
    assert (
        run(
            "quantize",
            source,
            out,
            "--format",
            "nvfp4",
            "--method",
            "calibrated",
            *options,
            "--device",
            "cpu",
        )
        == 0
    )
    twin = transformers.AutoModelForCausalLM.from_pretrained(source)
    nybble.quantize_(twin, method="calibrated", calibration=CHATS, tokens=300, context=64, seed=5)
    assert torch.equal(logits(twin), logits(nybble.from_pretrained(out)))
    capfd.readouterr()
    assert run("eval", out, "--against", source, *options, "--json") == 0
    windows = tokens_in(file, model, Amount(300, 64, 5))
    assert json.loads(capfd.readouterr().out)["tokens"] == sum(len(window) - 1 for window in windows)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return nybble.from_pretrained(save_llava(tmp_path_factory.mktemp("llava")))


def test_images_in_every_form_reach_the_processor(llava, tmp_path, capfd):
    image = Image.fromarray(torch.randint(256, (20, 24, 3), dtype=torch.uint8).numpy())
    image.save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()

    def asked(part):
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "Who?"}]}]}

    processor = transformers.AutoProcessor.from_pretrained(llava.name_or_path)
    expected = processor.apply_chat_template(
        asked({"type": "image", "image": image})["messages"],
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    address = "data:image/png;base64," + base64.b64encode(data).decode()
    (file := tmp_path / "a.jsonl").write_bytes(
        lines(
            [
                asked({"type": "image", "image": "a.png"}),
                asked({"type": "image_url", "image_url": {"url": address}}),
                {"image": "a.png", "conversations": [{"from": "human", "value": "<image>\nWho?"}]},
                {"image": "a.png", "text": "Who?"},
            ]
        )
    )
    (tmp_path / "a.parquet").write_bytes(
        as_parquet([asked({"type": "image"}) | {"images": [{"bytes": data}]}])
    )
    windows = texts.from_file(file, llava, ALL) + texts.from_file(tmp_path / "a.parquet", llava, ALL)
    assert len(windows) == 5
    assert all(torch.equal(window[key], value) for window in windows for key, value in expected.items())

    source, out = llava.name_or_path, tmp_path / "out"
    assert run("quantize", source, out, "--format", "nvfp4", "--method", "calibrated", "--text", file) == 0
    assert "no input" not in capfd.readouterr().err
    assert run("eval", out, "--against", source, "--text", file, "--json") == 0
    assert json.loads(capfd.readouterr().out)["tokens"] == 4 * (len("user:Who?") - 1)

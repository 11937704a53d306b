"""What a predictor sends, and what it makes of an answer."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from sagemaker import deserializers as de
from sagemaker import serializers as se


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("serializer", "data", "content_type", "body"),
    [
        (se.IdentitySerializer("image/png"), b"\x89", "image/png", b"\x89"),
        (se.NumpySerializer("float32"), [1, 2], "application/x-npy", npy(np.float32([1, 2]))),
        (se.NumpySerializer("float32"), np.int8([1]), "application/x-npy", npy(np.int8([1]))),
        (se.NumpySerializer(), torch.ones(2, requires_grad=True), "application/x-npy", npy(np.float32([1, 1]))),
        (se.TorchTensorSerializer(), torch.ones(1), "tensor/pt", npy(np.float32([1]))),
        (se.JSONSerializer(), {"a": [np.arange(2)]}, "application/json", '{"a": [[0, 1]]}'),
        (se.JSONSerializer(), io.StringIO("[1]"), "application/json", "[1]"),
        (se.JSONLinesSerializer(), [{"a": 1}, [2]], "application/jsonlines", '{"a": 1}\n[2]'),
        (se.CSVSerializer(), [1, "a,b"], "text/csv", '1,"a,b"'),
        (se.CSVSerializer(), np.arange(4).reshape(2, 1, 2), "text/csv", "0,1\n2,3"),
        (se.CSVSerializer(), ["1,2", "3,4"], "text/csv", "1,2\n3,4"),
        (se.CSVSerializer(), "1,2", "text/csv", "1,2"),
        (se.CSVSerializer(), pd.DataFrame({"a": [1], "b": [2]}), "text/csv", "1,2\n"),
        (se.StringSerializer(), "é", "text/plain", b"\xc3\xa9"),
        (se.LibSVMSerializer(), "0 1:2", "text/libsvm", "0 1:2"),
        (se.DataSerializer(), {"data": b"a"}, "file-path/raw-bytes", b"a"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_serializer_gives_the_body_and_its_type(serializer, data, content_type, body):
    assert (serializer.CONTENT_TYPE, serializer.serialize(data)) == (content_type, body)


@pytest.mark.parametrize(
    ("serializer", "data", "told"),
    [
        (se.NumpySerializer(), [], "empty"),
        (se.NumpySerializer(), {"a": 1}, "only as a pickle"),
        (se.CSVSerializer(), [[]], "empty"),
        (se.CSVSerializer(), 3, "given a int"),
        (se.JSONLinesSerializer(), 3, "a value for each line"),
        (se.DataSerializer(), "absent.png", "cannot read absent.png"),
    ],
)
def test_a_serializer_says_what_it_cannot_send(serializer, data, told):
    with pytest.raises(ValueError, match=told):
        serializer.serialize(data)


@pytest.mark.parametrize(
    ("deserializer", "accept", "content_type", "body", "value"),
    [
        (de.BytesDeserializer(), "*/*", "a/b", b"a", b"a"),
        (de.StringDeserializer("latin-1"), "application/json", "a/b", b"\xe9", "é"),
        (de.CSVDeserializer(), "text/csv", "text/csv", b'1,"a\nb"\n3,4\n', [["1", "a\nb"], ["3", "4"]]),
        (de.JSONDeserializer(), "application/json", "a/b", b'{"a": 1}', {"a": 1}),
        (de.JSONLinesDeserializer(), "application/jsonlines", "a/b", b"1\n[2]\n", [1, [2]]),
        (de.NumpyDeserializer(), "application/x-npy", "application/x-npy", npy([1, 2]), np.array([1, 2])),
        (de.NumpyDeserializer(), "application/x-npy", "application/json; charset=utf-8", b"[1.5]", np.array([1.5])),
        (de.NumpyDeserializer(accept="text/csv"), "text/csv", "text/csv", b"1,2\n3,4", np.array([[1, 2], [3, 4]])),
        (de.TorchTensorDeserializer(), "tensor/pt", "tensor/pt", npy([3]), torch.tensor([3])),
        (de.PandasDeserializer(), "text/csv", "text/csv", b"a\n1", pd.DataFrame({"a": [1]})),
        (de.PandasDeserializer(), "text/csv", "application/json", b'{"a": {"0": 1}}', pd.DataFrame({"a": [1]})),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_deserializer_reads_the_answer(deserializer, accept, content_type, body, value):
    found = deserializer.deserialize(io.BytesIO(body), content_type)
    assert (deserializer.ACCEPT[0], repr(found)) == (accept, repr(value))


def test_an_answer_is_never_unpickled():
    with pytest.raises(ValueError, match="never unpickled"):
        de.NumpyDeserializer(allow_pickle=True).deserialize(io.BytesIO(npy([{}])), "application/x-npy")

"""Sentence embeddings, from an ONNX model on this computer or from an endpoint."""

import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from etils import epath
from tqdm import tqdm

from data_gen.common.errors import InputError
from data_gen.common.files import atomic_writer
from data_gen.llm.config import Role, Settings
from data_gen.llm.endpoint import Endpoint
from data_gen.mining.extras import require
from data_gen.records import content_id

Embedder = Callable[[Sequence[str]], np.ndarray]
VERSION = 1
_MAX_TOKENS = 256
_BATCH = 64
_TEXTS_PER_FILE = 1024


def local_embedder(model: str, key: str = "embeddings.model") -> Embedder:
    """The mean of a model's token vectors. `model` is the hub name or folder in config `key`."""
    require("onnxruntime")
    import onnxruntime
    import tokenizers

    onnxruntime.disable_telemetry_events()
    tokenizer = tokenizers.Tokenizer.from_file(_model_file(model, "tokenizer.json", key))
    tokenizer.enable_truncation(_MAX_TOKENS)
    tokenizer.enable_padding()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        _model_file(model, "onnx/model.onnx", key), options, providers=["CPUExecutionProvider"]
    )

    def embed(texts: Sequence[str]) -> np.ndarray:
        encoded = tokenizer.encode_batch(list(texts))
        ids = np.array([row.ids for row in encoded], np.int64)
        mask = np.array([row.attention_mask for row in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        states = session.run(None, {slot.name: inputs[slot.name] for slot in session.get_inputs()})
        return (states[0] * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)

    return embed


def _model_file(model: str, name: str, key: str) -> str:
    import huggingface_hub

    try:
        if Path(model).is_dir():
            return str((Path(model) / name).resolve(strict=True))
        return huggingface_hub.hf_hub_download(model, name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Can't get {name} of {model}. Set --config.{key} to a hub name or a folder "
            "that has it, or use an endpoint with --config.llm.roles.embedder.model."
        ) from error


def endpoint_embedder(role: Role, settings: Settings) -> Embedder:
    """The `/embeddings` route of an OpenAI-compatible server."""
    import openai

    endpoint = Endpoint("embedder", role)

    def embed(texts: Sequence[str]) -> np.ndarray:
        try:
            with openai.OpenAI(
                base_url=role.base_url,
                api_key=endpoint.key or "none",
                max_retries=settings.max_retries,
                timeout=settings.timeout,
            ) as sdk:
                reply = sdk.embeddings.create(
                    model=role.model, input=list(texts), encoding_format="float"
                )
            # Some servers leave out the index of the first row.
            rows = {row.index or 0: row.embedding for row in reply.data}
            return np.array([rows[index] for index in range(len(texts))], np.float32)
        except (openai.OpenAIError, ValueError, LookupError, TypeError, AttributeError) as error:
            body = error.response.text if isinstance(error, openai.APIStatusError) else ""
            said = endpoint.redact(f"{error} {body}")
            raise InputError(
                f"{endpoint.label} gave no embeddings ({said}). Check llm.roles.embedder, and run "
                "the same command."
            ) from None

    return embed


class StoredEmbeddings:
    """Unit vectors for texts. Each is computed once, and kept under its model's name."""

    def __init__(self, embedder: Embedder, model: str, folder: epath.Path) -> None:
        self._embedder, self._model = embedder, model
        self._folder = folder / content_id(model)
        self._vectors: dict[str, np.ndarray] = {}
        for file in sorted(self._folder.glob("*.npz")) if self._folder.exists() else []:
            self._vectors.update(_read(file))

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        # Texts of a like length share a batch, so little of it is padding.
        new = sorted(dict.fromkeys(t for t in texts if content_id(t) not in self._vectors), key=len)
        for start in tqdm(range(0, len(new), _TEXTS_PER_FILE), "embeddings", delay=5):
            self._add(new[start : start + _TEXTS_PER_FILE])
        return np.array([self._vectors[content_id(text)] for text in texts])

    def _add(self, texts: Sequence[str]) -> None:
        batches = [self._embedder(texts[i : i + _BATCH]) for i in range(0, len(texts), _BATCH)]
        vectors = np.concatenate(batches).astype(np.float32)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not (np.isfinite(lengths) & (lengths > 0)).all():
            raise InputError(f"{self._model} gave an embedding that is zero or NaN. Use another.")
        vectors /= lengths
        keys = [content_id(text) for text in texts]
        np.savez(buffer := io.BytesIO(), version=VERSION, keys=keys, vectors=vectors)
        with atomic_writer(self._folder / f"{content_id(*keys)}.npz") as file:
            file.write(buffer.getvalue())
        self._vectors.update(zip(keys, vectors, strict=True))


def _read(file: epath.Path) -> dict[str, np.ndarray]:
    try:
        with np.load(io.BytesIO(file.read_bytes()), allow_pickle=False) as stored:
            if (version := int(stored["version"])) <= VERSION:
                return dict(zip(stored["keys"].tolist(), stored["vectors"], strict=True))
    except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is damaged. Remove it, and run the same command.") from error
    raise InputError(f"{file} has format {version}, newer than {VERSION}. Upgrade crisp-jax.")

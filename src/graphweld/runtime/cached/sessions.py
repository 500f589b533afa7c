"""Starts a session for an ONNX file from the cache, or compiles it and adds it there."""

import copy
import dataclasses
import weakref

from graphweld.errors import noting_warnings, warn
from graphweld.kernels.store import Store
from graphweld.operators.registry import custom_names
from graphweld.runtime.cached.entries import read_program, write_program_later
from graphweld.runtime.cached.keys import Opaque, is_built_in, key_of
from graphweld.runtime.cached.model_file import ModelFile
from graphweld.runtime.request import Request
from graphweld.runtime.session import Session


def start_from_file(file: ModelFile, request: Request, store: Store) -> Session:
    key = _key(file, request, store)
    if key is not None and (session := _recall(key, file, request, store)) is not None:
        return session
    with noting_warnings() as warnings:
        session = _compile(file, request, store)
    state, alive = session._state(), weakref.ref(session)
    # Only now have the entry points been read.
    if key is not None and is_built_in(request.backend) and not state.engine.plugins:
        state.cache_writer = write_program_later(
            key, file, state.engine, warnings, lambda: getattr(alive(), "_has_been_called", True)
        )
    return session


def _compile(file: ModelFile, request: Request, store: Store) -> Session:
    # A plug-in may look at any node, and `outputs` may name any value.
    as_written = request.outputs is not None or not is_built_in(request.backend)
    return request.start(file.load(as_written), store, file.outline.constants)


def _key(file: ModelFile, request: Request, store: Store) -> str | None:
    """None where the user's own code has a say in the program."""
    if not is_built_in(request.backend) or not custom_names().isdisjoint(file.outline.operators):
        return None
    try:
        return key_of(request, store.threads, store.precision, store.tune, file.digests)
    except Opaque:
        return None


def _recall(key: str, file: ModelFile, request: Request, store: Store) -> Session | None:
    with noting_warnings() as given:
        found = read_program(key, file, store)
        if found is None:
            return None
        engine, warnings = found
        request = copy.deepcopy(request)  # the caller may go on to change its options
        session = Session(engine, lambda: request.recipe(file.load()), file.mappings, file.outline.constants)
    for message in warnings:
        if message not in given:
            warn(message)

    def compile_again() -> Session:
        return _compile(file, request, dataclasses.replace(store, packed={}, code=dict(store.code)))

    file.forget_model()
    session._state().compile_again = compile_again
    return session

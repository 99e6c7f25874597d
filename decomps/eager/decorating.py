"""A block as a decorator, also of functions whose body runs after the call has returned."""

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any

from .scopes import Stack, in_force

Function = Callable[..., Any]


def inside(block: AbstractContextManager[None], function: Function) -> Function:
    """`function`, whose body runs in `block`. Whoever consumes a generator stays outside."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with block:
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with block:
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        body, resumptions = function(*args, **kwargs), _Resumptions(block)
        resume, sent = body.send, None
        while True:
            try:
                with resumptions.next():
                    item = resume(sent)
            except StopIteration as end:
                return end.value
            try:
                resume, sent = body.send, (yield item)
            except BaseException as error:
                resume, sent = body.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        body, resumptions = function(*args, **kwargs), _Resumptions(block)
        resume, sent = body.asend, None
        while True:
            try:
                with resumptions.next():
                    item = await resume(sent)
            except StopAsyncIteration:
                return
            try:
                resume, sent = body.asend, (yield item)
            except BaseException as error:
                resume, sent = body.athrow, error

    wrapper: Function = plain
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    return functools.wraps(function)(wrapper)


class _Resumptions:
    """Enters a block for each step of a generator, and within it those open at the last yield."""

    def __init__(self, block: AbstractContextManager[None]) -> None:
        self._block = block
        self._own: Stack = ()

    @contextlib.contextmanager
    def next(self) -> Iterator[None]:
        with self._block:
            outer = in_force.local.get()
            in_force.local.set(self._own + outer)
            try:
                yield
            finally:
                self._own = tuple(scope for scope in in_force.local.get() if scope not in outer)
                in_force.local.set(outer)

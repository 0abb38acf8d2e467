"""Weak proxies and mapping proxies, which pass everything on to the object behind them."""

from __future__ import annotations

from typing import Any

from sot_executor.capture.polyfills.primitives import behind


def attribute(proxy: object, name: str, /) -> Any:
    return getattr(behind(proxy), name)


def call(proxy: object, /, *args: Any, **kwargs: Any) -> Any:
    return behind(proxy)(*args, **kwargs)


def truth(proxy: object, /) -> bool:
    return bool(behind(proxy))


def length(proxy: object, /) -> int:
    return len(behind(proxy))


def iterate(proxy: object, /) -> Any:
    return iter(behind(proxy))


def contains(proxy: object, key: object, /) -> bool:
    return key in behind(proxy)


def item(proxy: object, key: object, /) -> Any:
    return behind(proxy)[key]


def get(proxy: object, key: object, default: object = None, /) -> Any:
    return behind(proxy).get(key, default)


def keys(proxy: object, /) -> Any:
    return behind(proxy).keys()


def values(proxy: object, /) -> Any:
    return behind(proxy).values()


def items(proxy: object, /) -> Any:
    return behind(proxy).items()

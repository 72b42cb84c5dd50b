"""The part of pydantic's `BaseModel` that users' files call on verl's records."""

import copy
import inspect
import json
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(kw_only_default=True)
class Model:
    """Fields are annotations, as in a dataclass. An unknown keyword is kept as a further field."""

    _fields: ClassVar[tuple[str, ...]] = ()
    __slots__ = ("__dict__", "model_fields_set")

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(dict.fromkeys([*cls._fields, *inspect.get_annotations(cls)]))

    def __init__(self, /, **values: Any) -> None:
        kind = type(self)
        if missing := [name for name in self._fields if name not in values and not hasattr(kind, name)]:
            raise ValueError(f"{kind.__name__} needs {', '.join(missing)}")
        for name in self._fields:
            vars(self)[name] = values[name] if name in values else copy.deepcopy(getattr(kind, name))
        vars(self).update(values)
        self.model_fields_set = set(values)
        vars(self).update(self._converted())

    def _converted(self) -> dict[str, Any]:
        """The fields that are stored in another form than they may be given in."""
        return {}

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name != "model_fields_set":
            self.model_fields_set.add(name)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    @classmethod
    def model_validate(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise ValueError(f"{cls.__name__} is made from a dict, not from {value!r:.80}")
        return cls(**value)

    @classmethod
    def model_validate_json(cls, text: str | bytes) -> Self:
        return cls.model_validate(json.loads(text))

    def model_dump(
        self,
        *,
        mode: str = "python",
        exclude: Collection[str] | None = None,
        exclude_unset: bool = False,
        exclude_none: bool = False,
    ) -> dict[str, Any]:
        def dumped(value: Any) -> Any:
            if isinstance(value, Model):
                return value.model_dump(exclude_unset=exclude_unset, exclude_none=exclude_none)
            if isinstance(value, dict):
                return {key: dumped(item) for key, item in value.items()}
            return [dumped(item) for item in value] if isinstance(value, list) else value

        left_out = {*(exclude or ()), *(vars(self).keys() - self.model_fields_set if exclude_unset else ())}
        return {
            name: dumped(value)
            for name, value in vars(self).items()
            if name not in left_out and not (exclude_none and value is None)
        }

    def model_dump_json(self, *, indent: int | None = None, **options: Any) -> str:
        separators = None if indent else (",", ":")
        return json.dumps(self.model_dump(**options), indent=indent, separators=separators, ensure_ascii=False)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copied = copy.deepcopy(self) if deep else copy.copy(self)
        vars(copied).update(update or {})
        copied.model_fields_set = {*self.model_fields_set, *(update or ())}
        return copied

"""Keeps rows with an age of 18 or more, uses `name` as the key, and sets `senior`."""

from rowmill import Record, Refuse


class Transform:
    def __init__(self, column: str) -> None:
        """The arguments are the plugin's settings in the pipeline file."""
        self.column = column

    def apply(self, record: Record) -> bool:
        """Returning False omits the record. An exception parks the row."""
        age: int = record[self.column]
        if age < 0:
            raise Refuse("the age is negative")
        record.key_by("name")
        record["senior"] = age >= 65
        return age >= 18

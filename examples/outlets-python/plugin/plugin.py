"""Builds an outlet's document from nine tables."""

from rowmill import Lookup, Record

CHILDREN = {
    "reps": ("outlet_rep", ["id", "name", "phone"]),
    "projects": ("outlet_project", ["id", "project", "starts_on"]),
    "wholesalers": ("outlet_wholesaler", ["id", "wholesaler", "share"]),
    "labels": ("outlet_label", ["id", "label_code"]),
}


class Transform:
    def __init__(self) -> None:
        child_key = ["outlet_code", "deleted"]
        self.children = {field: Lookup(table, child_key, columns) for field, (table, columns) in CHILDREN.items()}
        self.extra = Lookup("outlet_extra", "outlet_code", ["seats", "chain_code", "grade_code"])
        self.dictionary = Lookup("dict", ["code", "kind"], "name")
        self.label = Lookup("label", "code", "name")
        self.channel = Lookup("channel", "code")

    def apply(self, outlet: Record) -> bool:
        if outlet["deleted"]:
            return False
        outlet.key = code = outlet["code"]
        outlet.retain("code", "name", "channel_code", "credit_limit")

        for extra in self.extra.find(code):
            outlet.update(extra)
            for field, kind in [("chain", 4), ("grade", 6)]:
                for entry in self.dictionary.find(extra[f"{field}_code"], kind):
                    outlet[f"{field}_name"] = entry["name"]

        children = {field: lookup.find(code, 0) for field, lookup in self.children.items()}
        for field, rows in children.items():
            outlet.attach(field, rows)
        names = [label["name"] for link in children["labels"] for label in self.label.find(link["label_code"])]
        outlet["label_names"] = ",".join(names) if names else None

        if path := self.find_channel_path(outlet["channel_code"]):
            outlet["channel_codes"] = ",".join(path)
            outlet["channel_names"] = "-".join(path.values())
        return True

    def find_channel_path(self, code: str | None) -> dict[str, str]:
        """Maps codes to names, from the root to `code`. Empty if a parent is missing or the path has a cycle."""
        path: dict[str, str] = {}
        while code is not None:
            channel = self.channel.first(code)
            if channel is None or channel["code"] in path:
                return {}
            path = {channel["code"]: channel["name"], **path}
            code = channel["parent_code"]
        return path

"""Benchmark plugin: reads two fields and sets the key."""


class Transform:
    def __init__(self, flag, key):
        self.flag, self.key = flag, key

    def apply(self, record):
        record.key = record[self.key]
        return record[self.flag] == 0

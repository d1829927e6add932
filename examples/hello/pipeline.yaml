# Requires no server:  rowmill run examples/hello/pipeline.yaml --once
name: hello
source:
  type: jsonl
  path: changes.jsonl
sinks:
  events: { type: jsonl, path: "-" }
routes:
  - table: customer
    sink: events
    transforms:
      - logical-delete: { column: deleted }
      - derive-key: { columns: [region, id], into: key }
      - fields: { drop: [password, deleted], case: camel }

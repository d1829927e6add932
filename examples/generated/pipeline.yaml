# Writes synthetic orders as events to standard output. Requires no server.
name: generated
source:
  type: generate
  rate: 5                           # rows per second; set `count` to limit the total
  columns:
    id: serial
    customer: int 1..1000
    amount: decimal 0..500.00
    status: [new, paid, shipped]
    note: text 12 or null
    created_at: datetime
sinks:
  events: { type: jsonl, path: "-" }
routes:
  - table: orders
    sink: events
    transforms:
      - filter: { where: { amount: { ge: 100 } } }

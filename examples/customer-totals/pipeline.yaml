# A document for each customer with the total of their orders, maintained by a plugin's Painless script.
# Build the plugin first:  rowmill plugin build examples/customer-totals/plugin
name: customer-totals
source:
  type: mysql
  url: ${MYSQL_URL}
sinks:
  search:
    type: elasticsearch
    url: ${SEARCH_URL}
    indexes:
      "*":
        mappings:
          properties:
            total: { type: scaled_float, scaling_factor: 100 }
            amounts: { type: object, enabled: false }
routes:
  - table: orders
    sink: search
    target: ${TARGET:-customers}
    transforms:
      - logical-delete: { column: deleted }
      - ./plugin/plugin.wasm

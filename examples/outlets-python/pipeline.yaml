# The document of outlets-joined, from a Python plugin. Build it first: rowmill plugin build examples/outlets-python/plugin
name: outlets-python
source:
  type: mysql
  url: ${MYSQL_URL}
sinks:
  search: { type: elasticsearch, url: "${SEARCH_URL}" }
routes:
  - table: outlet
    sink: search
    target: ${TARGET:-outlets}
    transforms:
      - ./plugin/plugin.wasm

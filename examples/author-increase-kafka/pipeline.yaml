# Each author's first reading and the increase since, from a topic that is keyed by author. Several processes can run it.
name: author-increase-kafka
source:
  type: kafka
  brokers: ${KAFKA_BROKERS}
  topics: author_readings
  group: ${KAFKA_GROUP:-author-increase}
  shared: true
  operation: operation_type
state:
  type: redis
  url: ${REDIS_URL}
  adopt: "author:first:"            # another job's hashes, as in HSET author:first:UID followers 10
sinks:
  copy: { type: mysql, url: "${COPY_URL}", batch: { rows: 100, interval: 1s } }
routes:
  - table: author_readings
    sink: copy
    target: ${TARGET:-author_total}
    transforms:
      - filter: { causes: [insert] }
      - baseline: { by: [uid], values: [following, followers, likes, works], order_by: [id] }

# Each author's first reading and the increase since. Updates and deletes are ignored, so old readings can be purged.
name: author-increase
source:
  type: mysql
  url: ${MYSQL_URL}
sinks:
  copy: { type: mysql, url: "${COPY_URL}" }
routes:
  - table: author_reading
    sink: copy
    target: ${TARGET:-author_total}
    transforms:
      - baseline: { by: [uid], values: [following, followers, likes, works] }

# Nine tables in one document for each outlet, from one query. A change to any table updates the dependent documents.
name: outlets-sql
source:
  type: mysql
  url: ${MYSQL_URL}
sinks:
  search: { type: elasticsearch, url: "${SEARCH_URL}" }
routes:
  - sink: search
    target: ${TARGET:-outlets}
    query: |
      -- The path from the root of the channel tree.
      WITH RECURSIVE path (code, codes, names) AS (
        SELECT c.code, CAST(c.code AS CHAR(200)), CAST(c.name AS CHAR(400))
        FROM channel c WHERE c.parent_code IS NULL
        UNION ALL
        SELECT c.code, CONCAT(p.codes, ',', c.code), CONCAT(p.names, '-', c.name)
        FROM channel c JOIN path p ON p.code = c.parent_code
      )
      SELECT o.code AS _id, o.code, o.name, o.channel_code, o.credit_limit,
        x.seats, x.chain_code, x.grade_code, chain.name AS chain_name, grade.name AS grade_name,
        path.codes AS channel_codes, path.names AS channel_names,

        -- Children, as nested arrays.
        (SELECT JSON_ARRAYAGG(JSON_OBJECT('id', r.id, 'name', r.name, 'phone', r.phone))
         FROM outlet_rep r WHERE r.outlet_code = o.code AND r.deleted = 0) AS reps,
        (SELECT JSON_ARRAYAGG(JSON_OBJECT('id', p.id, 'project', p.project, 'starts_on', p.starts_on))
         FROM outlet_project p WHERE p.outlet_code = o.code AND p.deleted = 0) AS projects,
        (SELECT JSON_ARRAYAGG(JSON_OBJECT('id', w.id, 'wholesaler', w.wholesaler, 'share', w.share))
         FROM outlet_wholesaler w WHERE w.outlet_code = o.code AND w.deleted = 0) AS wholesalers,
        (SELECT JSON_ARRAYAGG(JSON_OBJECT('id', ol.id, 'label_code', ol.label_code))
         FROM outlet_label ol WHERE ol.outlet_code = o.code AND ol.deleted = 0) AS labels,

        -- A nested join, with its values concatenated.
        (SELECT GROUP_CONCAT(l.name ORDER BY ol.id)
         FROM outlet_label ol JOIN label l ON l.code = ol.label_code
         WHERE ol.outlet_code = o.code AND ol.deleted = 0) AS label_names
      FROM outlet o
      LEFT JOIN outlet_extra x ON x.outlet_code = o.code
      LEFT JOIN dict chain ON chain.kind = 4 AND chain.code = x.chain_code
      LEFT JOIN dict grade ON grade.kind = 6 AND grade.code = x.grade_code
      LEFT JOIN path ON path.code = o.channel_code
      WHERE o.deleted = 0

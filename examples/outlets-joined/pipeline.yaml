# Nine tables in one document for each outlet. A change to any table updates the dependent documents.
name: outlets-joined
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
      - logical-delete: { column: deleted }
      - derive-key: { columns: [code] }
      - fields: { keep: [code, name, channel_code, credit_limit] }

      # A one-to-one join, then the names of its codes from the dictionary table.
      - join: { table: outlet_extra, on: { outlet_code: code }, select: [seats, chain_code, grade_code] }
      - join: { table: dict, on: { code: chain_code }, where: { kind: 4 }, select: [name as chain_name] }
      - join: { table: dict, on: { code: grade_code }, where: { kind: 6 }, select: [name as grade_name] }

      # Children, as nested arrays.
      - join:
          table: outlet_rep
          on: { outlet_code: code }
          where: { deleted: 0 }
          select: [id, name, phone]
          array: reps
      - join:
          table: outlet_project
          on: { outlet_code: code }
          where: { deleted: 0 }
          select: [id, project, starts_on]
          array: projects
      - join:
          table: outlet_wholesaler
          on: { outlet_code: code }
          where: { deleted: 0 }
          select: [id, wholesaler, share]
          array: wholesalers
      - join:
          table: outlet_label
          on: { outlet_code: code }
          where: { deleted: 0 }
          select: [id, label_code]
          array: labels

      # A nested join, with its values concatenated.
      - join:
          table: outlet_label
          on: { outlet_code: code }
          where: { deleted: 0 }
          join: { table: label, on: { code: label_code }, select: [name as label_names] }
          concat: ","

      # The path from the root of the channel tree.
      - join:
          table: channel
          on: { code: channel_code }
          ancestors: { code: parent_code }
          root: { parent_code: null }
          select: [code as channel_codes, name as channel_names]
          concat: { channel_codes: ",", channel_names: "-" }

//! Adds an order to its customer's total, with a custom Painless script.

use rowmill_sdk::{Context, Field, Record, Result, Script, Shape, Transform, Verdict};
use serde::Deserialize;
use serde_json::json;

/// A step may be applied twice, so the script stores each order's amount and recomputes the sum.
/// Incrementing the total would not be idempotent.
const SCRIPT_SOURCE: &str = "
    Map amounts = ctx._source.amounts ?: [:];
    for (step in params.steps) {
        if (step.amount == null) { amounts.remove(step.order) } else { amounts[step.order] = step.amount }
    }
    BigDecimal total = BigDecimal.ZERO;
    for (amount in amounts.values()) { total = total.add(new BigDecimal(amount)) }
    ctx._source.amounts = amounts;
    ctx._source.total = total.doubleValue();
    if (amounts.isEmpty()) { ctx.op = ctx.op == 'create' ? 'none' : 'delete' }";

#[derive(Deserialize)]
struct CustomerTotals {}

impl Transform for CustomerTotals {
    fn apply(&mut self, record: &mut Record) -> Result<Verdict> {
        let order = record.text("id").context("the order has no id")?;
        let params = json!({ "order": order, "amount": record.text("amount") }).to_string();
        let undo = json!({ "order": order }).to_string();
        record.key_by(&[Field::named("customer_id")])?;
        record.retain(&[]);
        record.set_shape(&Shape::Script(Script {
            source: SCRIPT_SOURCE.to_owned(),
            part: order,
            params,
            undo,
        }));
        Ok(Verdict::Keep)
    }
}

rowmill_sdk::export!(CustomerTotals);

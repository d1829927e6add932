// @ts-check
// Keeps rows with an age of 18 or more, uses `name` as the key, and sets `senior`.
import { Refuse } from "./sdk/rowmill.js";

export default class Adults {
  static settings = ["column"];

  /** @param {{ column: string }} settings - from the pipeline file */
  constructor({ column }) {
    this.column = column;
  }

  /**
   * Returning false omits the record. An exception parks the row.
   * @param {import("./sdk/rowmill.js").Record} record
   * @returns {boolean}
   */
  apply(record) {
    const age = Number(record.get(this.column));
    if (age < 0) throw new Refuse("the age is negative");
    record.keyBy("name");
    record.set("senior", age >= 65);
    return age >= 18;
  }
}

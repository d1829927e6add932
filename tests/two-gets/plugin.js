// Benchmark plugin: reads two fields and sets the key.
export default class TwoGets {
  constructor({ flag, key }) {
    this.flag = flag;
    this.key = key;
  }

  apply(record) {
    record.key = record.get(this.key);
    return record.get(this.flag) === 0;
  }
}

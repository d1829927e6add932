// Benchmark plugin: reads two fields and sets the key.
#include "rowmill.h"

const char *const rm_settings[] = {"flag", "key", NULL};

static rm_field flag, key;

const char *rm_configure(rm_string settings) {
  rm_string flag_name, key_name;
  if (!rm_text_setting(settings, "flag", &flag_name) || !rm_text_setting(settings, "key", &key_name)) return "missing setting";
  flag = rm_field_named(flag_name);
  key = rm_field_named(key_name);
  return NULL;
}

const char *rm_apply(rm_row row, rm_verdict *verdict) {
  rm_value value;
  if (!rm_get(row, key, &value) || value.tag != RM_TEXT) return "the key is not text";
  rm_set_key(row, value.val.text);
  if (!rm_get(row, flag, &value) || value.tag != RM_SIGNED) return "the flag is not a number";
  if (value.val.signed_) *verdict = RM_OMIT;
  return NULL;
}

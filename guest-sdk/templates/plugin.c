// Keeps rows with an age of 18 or more, uses `name` as the key, and sets `senior`.
#include "rowmill.h"

const char *const rm_settings[] = {"column", NULL};

static rm_field age_field, name_field, senior_field;

// `settings` is the plugin's settings in the pipeline file, as JSON. Returns an error message, or NULL.
const char *rm_configure(rm_string settings) {
  rm_string column;
  if (!rm_text_setting(settings, "column", &column)) return "the setting `column` is missing, or is not plain text";
  age_field = rm_field_named(column);
  name_field = rm_field_named(RM_STRING("name"));
  senior_field = rm_field_named(RM_STRING("senior"));
  return NULL;
}

// Sets `*verdict`, which defaults to RM_KEEP. Returns an error message, which parks the row, or NULL.
const char *rm_apply(rm_row row, rm_verdict *verdict) {
  rm_value age, name;
  if (!rm_get(row, age_field, &age) || age.tag != RM_SIGNED) return "the age is not a number";
  if (age.val.signed_ < 0) return "the age is negative";
  if (!rm_get(row, name_field, &name) || name.tag != RM_TEXT) return "the name is not text";
  rm_set_key(row, name.val.text);
  rm_set(row, senior_field, rm_boolean(age.val.signed_ >= 65));
  if (age.val.signed_ < 18) *verdict = RM_OMIT;
  return NULL;
}

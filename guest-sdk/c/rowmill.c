// Implements the exports of the `transform` world with the plugin's rm_settings, rm_configure and rm_apply.
#include "rowmill.h"

// Reads the next top-level setting of the host's compact JSON, and advances `*offset`. Returns false at the end.
static bool read_next_setting(rm_string json, size_t *offset, rm_string *name, rm_string *value) {
  size_t start = *offset + 1, colon_offset = 0;
  int depth = 0;
  bool is_in_string = false;
  for (*offset = start; *offset < json.len; ++*offset) {
    uint8_t byte = json.ptr[*offset];
    if (is_in_string && byte == '\\') ++*offset;
    if (byte == '"') is_in_string = !is_in_string;
    if (is_in_string) continue;
    if (!depth && (byte == ',' || byte == '}')) break;
    if (!colon_offset && byte == ':') colon_offset = *offset;
    depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
  }
  if (!colon_offset) return false;
  *name = (rm_string){json.ptr + start + 1, colon_offset - start - 2};
  *value = (rm_string){json.ptr + colon_offset + 1, *offset - colon_offset - 1};
  return true;
}

static bool is_equal_text(rm_string text, const char *other) { return text.len == strlen(other) && !memcmp(text.ptr, other, text.len); }

bool rm_text_setting(rm_string settings, const char *name, rm_string *text) {
  rm_string setting_name, value;
  for (size_t offset = 0; read_next_setting(settings, &offset, &setting_name, &value);) {
    if (!is_equal_text(setting_name, name) || value.ptr[0] != '"') continue;
    *text = (rm_string){value.ptr + 1, value.len - 2};
    for (size_t index = 0; index < text->len; index++) {
      if (text->ptr[index] == '\\') return false;
    }
    return true;
  }
  return false;
}

// Returns an error message for the first setting that is not in `rm_settings`, or NULL.
static const char *find_unknown_setting(rm_string settings) {
  static const char PREFIX[] = "unknown setting ";
  rm_string name, value;
  for (size_t offset = 0; read_next_setting(settings, &offset, &name, &value);) {
    const char *const *known_name = rm_settings;
    while (*known_name && !is_equal_text(name, *known_name)) known_name++;
    if (*known_name) continue;
    char *message = memset(malloc(sizeof PREFIX + name.len), 0, sizeof PREFIX + name.len);
    memcpy(message, PREFIX, sizeof PREFIX);
    memcpy(message + sizeof PREFIX - 1, name.ptr, name.len);
    return message;
  }
  return NULL;
}

void exports_transform_settings(transform_list_string_t *names) {
  names->len = 0;
  while (rm_settings[names->len]) names->len++;
  names->ptr = malloc(names->len * sizeof(rm_string));
  for (size_t index = 0; index < names->len; index++) transform_string_set(&names->ptr[index], rm_settings[index]);
}

bool exports_transform_configure(transform_string_t *settings, transform_string_t *error) {
  const char *error_message = find_unknown_setting(*settings);
  if (!error_message) error_message = rm_configure(*settings);
  rm_keep_memory();
  if (error_message) transform_string_set(error, error_message);
  return !error_message;
}

bool exports_transform_apply(transform_row_t row, transform_verdict_t *verdict, transform_string_t *error) {
  rm_release_memory();
  *verdict = RM_KEEP;
  const char *error_message = rm_apply(row, verdict);
  if (error_message) transform_string_set(error, error_message);
  return !error_message;
}

// Overrides the weak export of the bindings, which would call the no-op free() for each record.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the bindings define this name
void __wasm_export_exports_transform_apply_post_return(uint8_t *result) { (void)result; }

#include <c10/util/Exception.h>

#include <cmath>

#include <nopad/detection/format/json.h>

namespace nopad {
namespace {

/// A SAX handler that throws at the first violation of a limit, without building any JSON value.
class JsonLimitChecker final : public nlohmann::json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool key(string_t& /*value*/) override { return true; }
  bool start_object(size_t /*size*/) override { return increment_depth(); }
  bool start_array(size_t /*size*/) override { return increment_depth(); }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }

  /// Converting a float outside the range of int64_t to an integer is undefined behavior.
  bool number_float(double value, const std::string& /*text*/) override {
    constexpr double kMaxMagnitude = 1e18;
    TORCH_CHECK_VALUE(std::abs(value) <= kMaxMagnitude, "the number ", value,
                      " has a magnitude over the limit of ", kMaxMagnitude);
    return true;
  }

  /// Stops the check. nlohmann::json::parse then throws the same error.
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  bool increment_depth() {
    constexpr int kMaxDepth = 16;
    TORCH_CHECK_VALUE(++depth_ <= kMaxDepth, "JSON is nested more than ", kMaxDepth,
                      " levels deep");
    return true;
  }

  int depth_ = 0;
};

}  // namespace

nlohmann::json parse_json(std::string_view text) {
  // Check the limits first, because the parser allocates one array per "[" in "[[[[...".
  JsonLimitChecker checker;
  nlohmann::json::sax_parse(text, &checker);
  return nlohmann::json::parse(text);
}

}  // namespace nopad

#include "config/credentials.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/strip.h>
#include <openssl/err.h>
#include <openssl/pem.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>

#include "base/text.h"
#include "config/read_file.h"
#include "config/spelling.h"
#include "config/values.h"

namespace tensorlease::daemon {
namespace {

// A bundle of every public authority has about 250 KiB.
constexpr size_t kLargestBundle = 4 << 20;
// By default gRPC refuses a call whose headers exceed 8 KiB in all.
constexpr size_t kLongestHeader = 7 << 10;

Result<std::string> ReadText(const std::string& path, std::string_view kind) {
  if (absl::StrContains(path, "-----BEGIN")) {
    return Mistake("expected the path of a file, not its contents.");
  }
  // A reload reads it again, which standard input does not allow, and a pipe may block for ever.
  const std::string file = path == "-" ? "./-" : path;
  if (std::error_code absent; std::filesystem::is_other(file, absent)) {
    return Mistake("'{}' is not a regular file. Save {} in one.", Printable(path), kind);
  }
  const auto is_too_large = [](const std::string& read) { return read.size() > kLargestBundle; };
  ASSIGN_OR_RETURN(bytes, ReadFile(file, is_too_large));
  if (absl::StrContains(bytes, '\0') || is_too_large(bytes)) {
    return Mistake("'{}' does not hold {} as text in UTF-8.", Printable(path), kind);
  }
  return std::string(absl::StripPrefix(bytes, "\ufeff"));
}

// The first certificate or key in the text, read as gRPC will read it, or null.
template <typename T>
std::shared_ptr<T> DecodePem(const std::string& pem,
                             T* (*decode)(BIO*, T**, pem_password_cb*, void*),
                             void (*destroy)(T*)) {
  const std::shared_ptr<BIO> input(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())),
                                   BIO_free);
  // OpenSSL would otherwise ask the terminal.
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  std::shared_ptr<T> decoded(decode(input.get(), nullptr, no_passphrase, nullptr), destroy);
  ERR_clear_error();
  return decoded;
}

std::shared_ptr<X509> DecodeCertificate(const std::string& pem) {
  return DecodePem(pem, PEM_read_bio_X509_AUX, X509_free);
}

std::shared_ptr<EVP_PKEY> DecodeKey(const std::string& pem) {
  return DecodePem(pem, PEM_read_bio_PrivateKey, EVP_PKEY_free);
}

bool KeyFitsCertificate(const TlsConfig& tls) {
  const int fits =
      X509_check_private_key(DecodeCertificate(tls.cert_pem).get(), DecodeKey(tls.key_pem).get());
  ERR_clear_error();
  return fits == 1;
}

}  // namespace

Result<std::string> ReadCertificates(const std::string& path) {
  auto pem = ReadText(path, "a PEM certificate");
  if (pem && !DecodeCertificate(*pem)) {
    return Mistake("'{}' holds no valid certificate in PEM format.", Printable(path));
  }
  return pem;
}

Result<std::string> ReadPrivateKey(const std::string& path) {
  auto pem = ReadText(path, "a PEM key");
  if (pem && !DecodeKey(*pem)) {
    return Mistake("'{}' holds {}.", Printable(path),
                   absl::StrContains(*pem, "ENCRYPTED")
                       ? "a key with a passphrase. Take that off with `openssl pkey`"
                       : "no valid private key in PEM format");
  }
  return pem;
}

Result<std::string> ReadHeaderValue(const std::string& path) {
  ASSIGN_OR_RETURN(text, ReadText(path, "a header's value"));
  auto value = ParseHeaderValue(std::string(absl::StripAsciiWhitespace(text)));
  if (!value) {
    return Mistake("in '{}', {}", Printable(path), value.error().message());
  }
  return value;
}

Result<std::string> ParseHeaderName(std::string_view text) {
  constexpr auto kReserved = std::to_array<std::string_view>(
      {"accept-encoding", "connection", "content-encoding", "content-length", "content-type",
       "expect", "host", "inference-header-content-length", "te", "transfer-encoding", "upgrade",
       "user-agent"});
  std::string name = Lowercase(text);
  if (name.empty() || !IsWord(name, "-_.")) {
    return Mistake(
        "a header's name has only letters, digits, '-', '_' and '.', and then a colon and "
        "a space.");
  }
  if (name.starts_with("grpc-") || name.ends_with("-bin") ||
      std::ranges::count(kReserved, name) > 0) {
    return Mistake("the header {} has a meaning to gRPC or HTTP themselves. Choose another name.",
                   Quoted(name));
  }
  return name;
}

Result<std::string> ParseHeaderValue(std::string_view text) {
  if (text.empty() || text.size() > kLongestHeader ||
      !std::ranges::all_of(text, absl::ascii_isprint)) {
    return Mistake("the value must be one line of printable ASCII, not empty and at most {} long.",
                   FormatBytes(kLongestHeader));
  }
  return std::string(text);
}

Result<> CheckTls(const TlsConfig& tls) {
  if (tls.cert_file.empty() != tls.key_file.empty()) {
    return Mistake("cert_file and key_file go together. Give both.");
  }
  if (!tls.cert_file.empty() && !KeyFitsCertificate(tls)) {
    return Mistake("'{}' is not the key of the first certificate in '{}'.", Printable(tls.key_file),
                   Printable(tls.cert_file));
  }
  if (!tls.enabled && !(tls.ca_file.empty() && tls.cert_file.empty() && tls.server_name.empty())) {
    return Mistake(
        "TLS is set up but not turned on. Write 'enabled: true' under 'tls', or remove its "
        "other keys.");
  }
  return {};
}

}  // namespace tensorlease::daemon

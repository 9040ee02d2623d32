// Reads the certificates and headers with which the daemon authenticates to Triton. No error quotes
// a secret.
#pragma once

#include <string>
#include <string_view>

#include "base/result.h"
#include "config/config.h"

namespace tensorlease::daemon {

// Each gives the file's text.
Result<std::string> ReadCertificates(const std::string& path);
Result<std::string> ReadPrivateKey(const std::string& path);
Result<std::string> ReadHeaderValue(const std::string& path);

// Gives the name in lower case.
Result<std::string> ParseHeaderName(std::string_view text);
Result<std::string> ParseHeaderValue(std::string_view text);

// Whether the keys make sense together.
Result<> CheckTls(const TlsConfig& tls);

}  // namespace tensorlease::daemon

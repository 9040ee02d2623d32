#pragma once

#include <string>
#include <vector>

namespace tensorlease::daemon {

// Rows of text in columns that line up. Cells may hold anyone's text: they are made printable.
class Table {
 public:
  void AddRow(std::vector<std::string> cells);
  std::string Format() const;

 private:
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace tensorlease::daemon

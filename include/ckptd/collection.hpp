#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ckptd/export.h"
#include "ckptd/value.hpp"

namespace ckptd {

class CKPTD_API Trainer {
 public:
  virtual ~Trainer() = default;
  [[nodiscard]] virtual std::string run_id() const = 0;
  // Trains in `directory`, ending with Checkpointer::finish. With `use_cache` it resumes what is there.
  virtual void train(const std::filesystem::path& directory, bool use_cache) = 0;
  // What it passes as Options::settings.
  [[nodiscard]] virtual Value settings() const { return {}; }
  virtual void unload_model() {}
};

// Trainers whose ids all get "name/" in front.
struct Suite {
  std::string name;
  std::vector<std::shared_ptr<Trainer>> trainers;
};

// Trainers under one root directory, by id, in order.
class CKPTD_API Collection {
 public:
  using Item = std::pair<std::string, std::shared_ptr<Trainer>>;

  explicit Collection(std::filesystem::path root, const std::vector<std::shared_ptr<Trainer>>& trainers = {},
                      bool retain_models_in_memory = true);

  // Each adds all or nothing, and throws on an id that is empty, taken, or no path below the root.
  Collection& merge(std::shared_ptr<Trainer> trainer);
  Collection& merge(const Suite& suite);
  Collection& merge(const Collection& other);

  // Trains each in turn. With `use_cache`, it skips finished runs whose settings still match.
  // Returns the ids of those that it trained.
  std::vector<std::string> train(bool use_cache = true);

  [[nodiscard]] std::size_t size() const { return items_.size(); }
  [[nodiscard]] auto begin() const { return items_.begin(); }
  [[nodiscard]] auto end() const { return items_.end(); }
  [[nodiscard]] const std::vector<Item>& items() const { return items_; }
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] std::vector<std::shared_ptr<Trainer>> values() const;
  [[nodiscard]] std::shared_ptr<Trainer> get_trainer(const std::string& id) const;

 private:
  Collection& add(std::vector<Item> more);

  std::filesystem::path root_;
  bool retain_models_in_memory_;
  std::vector<Item> items_;
};

}  // namespace ckptd

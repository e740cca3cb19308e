//===- Cubin.cpp - Checks a cubin and finds its launch description --------===//
//
// The driver takes a cubin without its length, so everything that the headers
// point to is checked here first.
//
//===----------------------------------------------------------------------===//

#include "attn/Runtime/Description.h"

#include <cstring>
#include <elf.h>

using namespace attnrt;

static std::string_view slice(std::string_view bytes, uint64_t offset,
                              uint64_t length) {
  if (offset > bytes.size() || length > bytes.size() - offset)
    fail("this cubin is truncated or damaged; compile it again");
  return bytes.substr(offset, length);
}

template <typename T>
static std::vector<T> readTable(std::string_view bytes, uint64_t offset,
                                uint64_t count) {
  std::string_view table = slice(bytes, offset, count * sizeof(T));
  std::vector<T> entries(count);
  if (count > 0)
    std::memcpy(entries.data(), table.data(), table.size());
  return entries;
}

std::string_view attnrt::findDescription(std::string_view cubin) {
  if (!cubin.starts_with(ELFMAG))
    fail("this is not a cubin");
  Elf64_Ehdr header = readTable<Elf64_Ehdr>(cubin, 0, 1)[0];
  if (header.e_machine != EM_CUDA || header.e_ident[EI_CLASS] != ELFCLASS64)
    fail("this is an ELF file, but not a cubin");
  for (const Elf64_Phdr &segment :
       readTable<Elf64_Phdr>(cubin, header.e_phoff, header.e_phnum))
    slice(cubin, segment.p_offset, segment.p_filesz);
  std::vector<Elf64_Shdr> sections =
      readTable<Elf64_Shdr>(cubin, header.e_shoff, header.e_shnum);
  auto getContents = [&](uint64_t index) {
    if (index >= sections.size())
      fail("this cubin is damaged; compile it again");
    return sections[index].sh_type == SHT_NOBITS
               ? ""
               : slice(cubin, sections[index].sh_offset,
                       sections[index].sh_size);
  };

  std::optional<std::string_view> description;
  for (size_t i = 0; i < sections.size(); ++i) {
    std::string_view contents = getContents(i);
    if (sections[i].sh_type != SHT_SYMTAB || description)
      continue;
    std::string_view names = getContents(sections[i].sh_link);
    for (const Elf64_Sym &symbol : readTable<Elf64_Sym>(
             contents, 0, contents.size() / sizeof(Elf64_Sym))) {
      using namespace std::string_view_literals;
      if (symbol.st_name < names.size() &&
          names.substr(symbol.st_name).starts_with("attn_description\0"sv))
        description = slice(getContents(symbol.st_shndx), symbol.st_value,
                            symbol.st_size);
    }
  }
  if (!description)
    fail("this cubin has no launch description, so attn did not make it");
  return *description;
}

/* A GGUF model: one file, or the parts NAME-00001-of-0000N.gguf and so on. */
#include <limits.h>
#include <stdio.h>

#include "model.h"

enum { MAX_PARTS = UINT16_MAX };

static nib_status part_path(char *path, const char *given, const gguf_header *header,
                            uint64_t part) {
    char suffix[64];
    int length = snprintf(suffix, sizeof suffix, "-%05" PRIu64 "-of-%05" PRIu64 ".gguf",
                          header->part + 1, header->parts);
    int stem = (int)strlen(given) - length;
    if (stem < 0 || strcmp(given + stem, suffix) != 0)
        return FILE_ERROR(given, "it is one part of a split model, so its name must end in %s",
                          suffix);
    snprintf(path, PATH_MAX, "%.*s-%05" PRIu64 "-of-%05" PRIu64 ".gguf", stem, given, part + 1,
             header->parts);
    return NIB_OK;
}

static nib_status read_part(nib_model *model, const gguf_header *given, uint64_t part,
                            uint64_t *first_alignment) {
    char path[PATH_MAX];
    NIB_TRY(part_path(path, model->path, given, part));
    if (!path_exists(path))
        return FILE_ERROR(path, "this part of the split model is missing");
    if (part != given->part)
        NIB_TRY(model_map_file(model, path));
    const mapped_file *file = &model->files[part == given->part ? 0 : model->file_count - 1];
    gguf_header header;
    NIB_TRY(gguf_read_header(file, &header));
    if (header.part != part || header.parts != given->parts ||
        header.all_tensors != given->all_tensors)
        return FILE_ERROR(path, "its split keys do not make it part %" PRIu64 " of the model in %s",
                          part + 1, model->path);
    if (part == 0)
        *first_alignment = header.alignment;
    return gguf_read_tensors(model, file, &header, *first_alignment);
}

nib_status gguf_read(nib_model *model) {
    gguf_header header;
    NIB_TRY(gguf_read_header(&model->files[0], &header));
    if (header.parts <= 1)
        return gguf_read_tensors(model, &model->files[0], &header, header.alignment);
    if (header.parts > MAX_PARTS || header.part >= header.parts)
        return FILE_ERROR(model->path,
                          "split.no is %" PRIu64 " and split.count %" PRIu64
                          "; the first must be below the second, and that at most %d",
                          header.part, header.parts, MAX_PARTS);
    uint64_t first_alignment = header.alignment;
    for (uint64_t part = 0; part < header.parts; part++)
        NIB_TRY(read_part(model, &header, part, &first_alignment));
    if (header.all_tensors && header.all_tensors != (uint64_t)model->tensor_count)
        return FILE_ERROR(model->path,
                          "its parts hold %" PRId64 " tensors, but split.tensors.count is %" PRIu64,
                          model->tensor_count, header.all_tensors);
    return NIB_OK;
}

# Writes OUTPUT, a C file that holds the text of each file that LIST names under ROOT.
file(READ ${LIST} names)
string(STRIP "${names}" names)
set(arrays "")
set(name_table "")
set(text_table "")
set(count 0)
foreach(name IN LISTS names)
    file(READ ${ROOT}/${name} hex HEX)
    string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
    string(APPEND arrays "static const unsigned char text${count}[] = {${bytes}0};\n")
    string(APPEND name_table "    \"${name}\",\n")
    string(APPEND text_table "    (const char *)text${count},\n")
    math(EXPR count "${count} + 1")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/sources.h\"\n${arrays}"
     "const char *const kernel_source_names[] = {\n${name_table}};\n"
     "const char *const kernel_source_texts[] = {\n${text_table}};\n"
     "const int kernel_source_count = ${count};\n")

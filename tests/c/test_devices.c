/* What each GPU is taken for, and which NVRTC compiles for it, on a fake driver. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/base.h"
#include "cuda/driver.h"
#include "cuda/gpu.h"
#include "cuda/nvrtc.h"
#include "support/fake_cuda.h"

static nib_status load_probe(gpu *device) {
    NIB_TRY(gpu_current(device));
    kernel_spec spec = {"common/base.cuh", "probe", device->profile.target};
    const kernel *loaded;
    return kernels_load(device, &spec, 1, &loaded);
}

static void each_gpu_gets_code_that_it_can_load(void **state) {
    (void)state;
    static const struct {
        int capability;
        nib_target target;
        const char *architecture;
    } cases[] = {
        {61, NIB_SM61, "sm_61"},     {62, NIB_SM61, "sm_62"},     {70, NIB_SM70, "sm_70"},
        {72, NIB_SM70, "sm_72"},     {86, NIB_SM86, "sm_86"},     {87, NIB_SM87, "sm_87"},
        {88, NIB_SM80, "sm_88"},     {90, NIB_SM90, "sm_90a"},    {101, NIB_SM80, "sm_101"},
        {103, NIB_SM103, "sm_100f"}, {110, NIB_SM110, "sm_110f"}, {121, NIB_SM121, "sm_120f"},
        {130, NIB_SM80, "sm_130"},
    };
    gpu device;
    for (int i = 0; i < NIB_COUNT(cases); i++) {
        fake_cuda_start((nib_target)cases[i].capability);
        fake_cuda_install_nvrtc(12090, 13000);
        assert_int_equal(load_probe(&device), NIB_OK);
        assert_int_equal(device.profile.target, cases[i].target);
        assert_string_equal(fake_cuda_architecture(), cases[i].architecture);
    }
    fake_cuda_start((nib_target)52);
    assert_int_equal(load_probe(&device), NIB_ERROR_DEVICE);
    assert_non_null(strstr(nib_last_error(), "compute capability 5.2; Nibble needs 6.0 or later"));
}

static void the_compiler_suits_the_gpu_and_the_driver(void **state) {
    (void)state;
    static const struct {
        nib_target target;
        int driver, twelve, thirteen, chosen;
        const char *outcome; /* the architecture, or words of the refusal */
    } cases[] = {
        {NIB_SM90, 13000, 12090, 13000, 13000, "sm_90a"},
        {NIB_SM90, 12040, 12090, 13000, 12090, "sm_90a"},
        {NIB_SM61, 13000, 12090, 13000, 12090, "sm_61"},
        {NIB_SM61, 13000, 0, 13000, 13000, "13.0 cannot compile for sm61: install NVRTC 12.1"},
        {NIB_SM80, 12000, 12000, 0, 12000, "12.0 cannot compile for sm80: install NVRTC 12.1"},
        {NIB_SM120, 12080, 12080, 0, 12080, "sm_120a"},
        {NIB_SM120, 13000, 12060, 13000, 13000, "sm_120f"},
        {NIB_SM121, 12090, 12080, 0, 12080, "12.8 cannot compile for sm121: install NVRTC 12.9"},
    };
    for (int i = 0; i < NIB_COUNT(cases); i++) {
        fake_cuda_start(cases[i].target);
        fake_cuda_install_nvrtc(cases[i].twelve, cases[i].thirteen);
        assert_int_equal(driver_load(), NIB_OK);
        driver_version = cases[i].driver;
        const nvrtc_library *nvrtc;
        assert_int_equal(nvrtc_load(NIB_CPU, &nvrtc), NIB_OK); /* which must not bind the choice */
        assert_int_equal(nvrtc_load(cases[i].target, &nvrtc), NIB_OK);
        assert_int_equal(nvrtc->version, cases[i].chosen);
        gpu device;
        if (load_probe(&device) == NIB_OK)
            assert_string_equal(fake_cuda_architecture(), cases[i].outcome);
        else
            assert_non_null(strstr(nib_last_error(), cases[i].outcome));
    }
}

/* In TFLOP/s, to the nearest. The figures are NVIDIA's for dense BF16 with FP32 sums. */
static int rate_of(nib_target target, bool geforce) {
    gpu device;
    fake_cuda_start(target);
    fake_cuda_name_geforce(geforce);
    assert_int_equal(gpu_current(&device), NIB_OK);
    return (int)(profile_flops(&device.profile) / 1e12 + 0.5);
}

static void geforce_cards_have_half_the_tensor_rate(void **state) {
    (void)state;
    assert_int_equal(rate_of(NIB_SM80, false), 312);
    assert_int_equal(rate_of(NIB_SM86, true), 71);
    assert_int_equal(rate_of(NIB_SM86, false), 142);
    assert_int_equal(rate_of(NIB_SM89, true), 165);
    assert_int_equal(rate_of(NIB_SM120, true), 210);
    /* A plan that is made with no GPU assumes the same rate. */
    assert_int_equal((int)(profile_flops(profile_of(NIB_SM89)) / 1e12), 165);
}

int main(void) {
    unsetenv("NIBBLE_NVRTC");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_gpu_gets_code_that_it_can_load),
        cmocka_unit_test(the_compiler_suits_the_gpu_and_the_driver),
        cmocka_unit_test(geforce_cards_have_half_the_tensor_rate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

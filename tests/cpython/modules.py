"""Which of CPython's test modules are run, and which of their tests no translation can pass."""

MODULES = [
    f"test_{name}"
    for name in """
    augassign binop bool call class compare contains contextlib decorators defaultdict dictcomps dictviews
    enumerate exception_variations exceptions funcattrs generators genexps index isinstance iter iterlen
    keywordonlyarg list listcomps named_expressions operator patma positional_only_arg property raise
    richcmp scope slice sort subclassinit super tuple unary with yield_from
    dict descr builtin copy dataclasses deque fstring functools grammar ordered_dict range weakref
    abc enum itertools set
    """.split()
]

# In both tables, a reason and the patterns of `module.Class.method` that it applies to.
TOO_SLOW = {
    "stress tests of threads": "test_weakref.*threaded*",
    "ten million turns of one loop": "test_itertools.*.test_long_chain_of_empty_iterables",
}

KNOWN = {
    "the addresses of tuples, which CPython reuses": "*tuple_reuse test_call.*.test_vectorcall_override",
    "how much memory a container has taken": """
        test_list.*.test_preallocation test_dict.*.test_splittable_popitem test_descr.SharedKeyTests.test_subclasses
    """,
    "reference counts, and the number of objects in the process": """
        test_enumerate.*.test_bug1229429 test_descr.ClassPropertiesAndMethods.test_slots
    """,
    "the frame objects in a traceback, which are copies": """
        test_raise.TestTracebackType.test_attrs test_exceptions.*.testSettingException
        test_exceptions.PEP626Tests.test_lineno_after_other_except test_exceptions.PEP626Tests.test_lineno_in_try
        test_exceptions.PEP626Tests.test_missing_lineno_shows_as_none
    """,
    "a recursion limit that leaves the translator no room": "test_exceptions.*.test_recursion_in_except_handler",
    "CPython functions whose C entry point has been swapped": "test_call.*.test_setvectorcall*",
    "a bug of CPython's, which the test expects to meet": "test_descr.*.test_restored_object_new",
}

"""Cases where a program's meaning depends on a declaration that its source does not plainly name.

Each case is a piece of a header, and the body of a function that returns an int. If the header were
pruned carelessly, most bodies would still compile but mean something else.
"""

TRAPS = {
    "overload": (
        "namespace at { inline int pick(long) { return 1; } inline int pick(int) { return 2; } }",
        "return at::pick(0);",
    ),
    "hiding": (
        "namespace at { inline int zeros(int) { return 1; } }"
        "namespace torch { using namespace at; inline int zeros(long) { return 2; } }",
        "return torch::zeros(0);",
    ),
    "using-directive": (
        "namespace c10::deep { inline int rank(int) { return 1; } }"
        "namespace shallow { using namespace c10::deep; inline int rank(long) { return 2; } }"
        "inline int rank(long) { return 3; }"
        "namespace other { using namespace c10::deep; inline int ask() { return rank(0); } }",
        "return other::ask();",
    ),
    "argument-dependent lookup": (
        "namespace jit { struct Node {}; inline int visit(Node) { return 1; } }"
        "using Handle = jit::Node; template <class T> int visit(T) { return 2; }",
        "return visit(Handle{});",
    ),
    "inline namespace": (
        "namespace lib { inline namespace v2 { inline int level(int) { return 1; } }"
        "namespace v2 { inline int level(char) { return 3; } }"
        "inline int level(long) { return 2; } }",
        "return lib::level(0) + 10 * lib::level('a');",
    ),
    "operator": (
        "namespace ops { struct Wide { Wide(long) {} };"
        "struct Left { operator int() { return 5; } };"
        "inline int operator%(Left, int) { return 1; } }",
        "return ops::Left{} % 3;",
    ),
    "specialization": (
        "template <class T> struct caster { static constexpr int id = 0; }; struct Dtype {};"
        "template <> struct caster<Dtype> { static constexpr int id = 1; };"
        "inline Dtype make_dtype() { return {}; }",
        "return caster<decltype(make_dtype())>::id;",
    ),
    "specialization for an alias": (
        "template <class T> struct width { static constexpr int id = 0; }; using Index = long;"
        "namespace far { struct Index {}; }"
        "template <> struct width<Index> { static constexpr int id = 1; };",
        "return width<long>::id;",
    ),
    "specialization for a member's alias": (
        "template <class T> struct depth { static constexpr int id = 0; }; struct Step {};"
        "struct Holder { using Step = short; };"
        "template <> struct depth<Holder::Step> { static constexpr int id = 1; };",
        "return depth<short>::id;",
    ),
    "specialization for a constant": (
        "template <int N> struct tile { static constexpr int id = 0; }; constexpr int Warp = 32;"
        "namespace far { struct Warp {}; }"
        "template <> struct tile<Warp> { static constexpr int id = 1; };",
        "return tile<32>::id;",
    ),
    "partial specialization": (
        "template <class T> struct is_small { using type = void; };"
        "template <class T, class = void> struct kind { static constexpr int id = 0; };"
        "template <class T> struct kind<T, typename is_small<T>::type>"
        "{ static constexpr int id = 1; };",
        "return kind<int>::id;",
    ),
    "specialized function": (
        "template <class T> int code() { return 0; }"
        "template <> inline int code<int>() { return 1; }",
        "return code<int>();",
    ),
    "detection": (
        "struct Layer { int forward(); int unasked(); };"
        "template <class T> auto has(int) -> decltype(T().forward()) { return 1; }"
        "template <class T> int has(long) { return 0; }",
        "return has<Layer>(0);",
    ),
    "override": (
        "struct Base { virtual int tag() { return 0; } };"
        "struct Derived : Base { int tag() { return 1; } };",
        "Base *b = new Derived; return b != nullptr;",
    ),
    "member defined outside": (
        "struct Tensor { int dim() const; int numel() const; Tensor(); operator int() const; };"
        "using Variable = Tensor; inline int Variable::dim() const { return 4; }"
        "inline int Tensor::numel() const { return 5; } inline Tensor::Tensor() {}"
        "inline Tensor::operator int() const { return 6; }",
        "return Tensor().dim() + Tensor();",
    ),
    "data that looks like functions": (
        "constexpr int bits(int n) { return n; } struct Cell { long v; };"
        "struct Packed { Cell (first); const Cell (*second); int third : bits(9); struct Cell (x);"
        "long (fourth); int fifth = bits(1); int (*sixth)(int); };",
        "return sizeof(Packed);",
    ),
    "special members": (
        "struct Owner { Owner(); Owner(const Owner &); ~Owner(); void operator=(Owner &&); };",
        "return __is_trivially_copyable(Owner) + __has_trivial_destructor(Owner);",
    ),
    "converted operand": (
        "namespace conv { struct Tag {}; struct Any { Any(long) {} };"
        "inline int operator&(Tag, Any) { return 1; } }",
        "return conv::Tag{} & 1;",
    ),
    "operand that converts to anything": (
        "namespace wild { struct Key {}; struct Unnamed {};"
        "struct Json { template <class T> requires requires { T{}; } operator T() const; };"
        "inline int operator+(Key, Unnamed) { return 1; }"
        "template <class... None> int operator+(Key, long) { return 2; } }",
        "return wild::Key{} + wild::Json{};",
    ),
    "deduced from braces": (
        "template <class T> struct Both { T a, b; };"
        "template <class T> int count(Both<T>, T) { return 1; }"
        "struct Two { Two(int, int) {} }; inline int count(Two, long) { return 2; }",
        "return count({1, 2}, 3);",
    ),
    "explicit template arguments": (
        "template <class T> struct Box { Box(T) {} };"
        "template <class T> int open(Box<T>) { return 1; }"
        "template <class T> int open(...) { return 2; }",
        "return open<int>(0);",
    ),
    "enumerator": (
        "constexpr int kFar = 1; namespace near_by { enum Reach { kFar = 2 }; }"
        "namespace near_by { inline int how_far() { return kFar; } }",
        "return near_by::how_far();",
    ),
    "member alias": (
        "using Size = char; struct Grid { using Size = long; Size cells; };",
        "return sizeof(Grid);",
    ),
    "hiding by an overload that does not fit": (
        "template <class T> struct Crate {}; inline int grab(int) { return 1; }"
        "namespace inner { template <class T> int grab(Crate<T>);"
        "template <class T> auto can(T t) -> decltype(grab(t)) { return 10; }"
        "inline int can(...) { return 20; } }",
        "return inner::can(0);",
    ),
    "specialization for an enumerator": (
        "enum Pace { Slow, Fast }; namespace far { struct Fast {}; }"
        "template <int N> struct gear { static constexpr int id = 1; };"
        "template <> struct gear<Fast> { static constexpr int id = 2; };",
        "return gear<1>::id;",
    ),
    "friend that takes no own type": (
        "inline int complain(int); class Complaint { friend int complain(int n) { return n; } };",
        "return complain(1);",
    ),
    "loop": (
        "namespace data { struct Range { int a[2]; }; inline int *begin(Range &r) { return r.a; }"
        "inline int *end(Range &r) { return r.a + 2; } }",
        "data::Range r{{1, 2}}; int sum = 0; for (int x : r) sum += x; return sum;",
    ),
    "static initializers": (
        "int enrol(int); struct Enrol { Enrol(int); }; int operator*(Enrol, Enrol);"
        "extern Enrol left, right; static Enrol one(1); static Enrol two(left * right);"
        "namespace { Enrol three(left * right); } inline int four = enrol(4); const Enrol five{5};"
        "struct Self { static inline int six = enrol(6); }; inline Enrol seven(left * right);"
        "struct Outer { struct Inner { inline const static decltype(1) eight = enrol(8); }; };",
        "return 0;",
    ),
    "emitted though unused": (
        "int exported() { return 1; } __attribute__((used)) inline int forced() { return 2; }"
        "[[gnu::constructor]] inline void early() {}"
        "template <class T> int full(); template <> int full<int>() { return 3; }",
        "return 0;",
    ),
    "explicit instantiation": (
        "template <class T> struct List { int head() { return 1; } int tail(); };"
        "template <class T> int List<T>::tail() { return 2; } template struct List<int>;",
        "return 0;",
    ),
    "two declarators": (
        "constexpr int low = 1, high = 2; int near(int), wide(int); enum Plain { kPlain = 7 };"
        "typedef int Small, *Pointer; struct Pair { int a; } pair_of_one;",
        "return high + wide(kPlain) + sizeof(Pointer) + pair_of_one.a;",
    ),
    "macros": (
        "\n#define HAS_FAST 1\n#define CALL(x) pasted_##x(0)\n"
        "inline int pasted_op(int) { return __COUNTER__; }"
        "inline int dead() { return __COUNTER__; }",
        "\n#ifdef HAS_FAST\nreturn CALL(op) + __COUNTER__ + __builtin_LINE();\n#endif\n",
    ),
    "literals": (
        'inline const char *odd() { return "};\\"{"; } constexpr char kBrace = \'}\';'
        'inline const char *raw() { return R"x(}\n# 1 "a"\n")x"; }'
        "inline int million(long) { return 1; } inline int million(int) { return 2; }",
        "return 1'000 + million(0) + 1'000 + u8'a' + '\"' + sizeof(\"'\") + sizeof(R\"(\")\");",
    ),
    "pragmas": (
        "inline int threads(long) { return 1; } inline int threads(int) { return 2; }"
        "\n#pragma pack(push, 1)\nstruct Unused { char c; };\nstruct Tight { char c; int i; };"
        "\n#pragma pack(pop)\ninline void rolled(int *p) {"
        "\n#pragma GCC unroll 4\nfor (int i = 0; i < 4; ++i) p[i] = 0; }",
        "int n = 0;\n#pragma omp parallel num_threads(threads(0))\nn = sizeof(Tight); return n;",
    ),
    "requirements": (
        "template <class T> requires requires(T t) { t + 1; }"
        "inline int unasked_sum(T) { return 1; }"
        "inline int after() { return 2; }",
        "return after();",
    ),
}

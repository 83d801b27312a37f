#pragma once
#include <thrust/iterator/constant_iterator.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/discard_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/config.cuh>

CUB_NAMESPACE_BEGIN
template <typename Value, typename Offset = ptrdiff_t>
using ConstantInputIterator = THRUST_NS_QUALIFIER::constant_iterator<Value, Offset>;

template <typename Value, typename Offset = ptrdiff_t>
using CountingInputIterator =
    THRUST_NS_QUALIFIER::counting_iterator<Value, THRUST_NS_QUALIFIER::use_default,
                                           THRUST_NS_QUALIFIER::use_default, Offset>;

template <typename Offset = ptrdiff_t>
using DiscardOutputIterator = THRUST_NS_QUALIFIER::discard_iterator<>;

template <typename Value, typename Function, typename Input, typename Offset = ptrdiff_t>
using TransformInputIterator =
    THRUST_NS_QUALIFIER::transform_iterator<Function, Input, Value, Value>;
CUB_NAMESPACE_END

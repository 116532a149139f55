// Tile shapes. They tune Ascend; here they are checked and stored.
#pragma once

#include "symbolic_scalar.h"

class TileShape {
public:
    static TileShape &Current(OPENPTO_SITE) {
        static TileShape current;
        openpto::detail::Site::Latest() = site;
        return current;
    }

    void SetVecTile(const openpto::detail::Scalars &shape, OPENPTO_SITE) {
        openpto::detail::Call(site, "set_vec_tile_shapes", openpto::detail::Tagged('*', shape));
    }

    template <class... Sizes,
              std::enable_if_t<(std::is_convertible_v<Sizes, npu::tile_fwk::SymbolicScalar> && ...), int> = 0>
    void SetVecTile(const Sizes &...sizes) {
        SetVecTile(openpto::detail::Scalars{npu::tile_fwk::SymbolicScalar(sizes)...}, openpto::detail::Site::Latest());
    }

    npu::tile_fwk::Shape GetVecTile(OPENPTO_SITE) const {
        return openpto::detail::Call(site, "get_vec_tile_shapes").Integers();
    }

    void SetCubeTile(const openpto::detail::Scalars &m, const openpto::detail::Scalars &k,
                     const openpto::detail::Scalars &n, bool enableSplitK = false, OPENPTO_SITE) {
        openpto::detail::Call(site, "set_cube_tile_shapes", m, k, n, enableSplitK);
    }

    void SetMatrixSize(const openpto::detail::Scalars &size, OPENPTO_SITE) {
        openpto::detail::Call(site, "set_matrix_size", size);
    }
};

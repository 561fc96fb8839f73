#pragma once

// All of rankone's C++ interface. A training loop needs only this:
//
//     rankone::MuonAdamW optimizer(*model, torch::optim::AdamWOptions(2e-3).weight_decay(0.1));
//     optimizer.zero_grad();
//     loss.backward();
//     optimizer.step();
//
// Start with muon_adamw.h and optimizers.h. To write an optimizer of your own, read potential.h.

#include <rankone/basis.h>
#include <rankone/build_info.h>
#include <rankone/muon_adamw.h>
#include <rankone/optimizers.h>
#include <rankone/orthogonalize.h>
#include <rankone/parameters.h>
#include <rankone/potential.h>
#include <rankone/potentials.h>

// The record that lets a push make the same checkpoint again from the files that a pull wrote.
#ifndef CKPTD_CLIENT_FORMATS_PULLED_FOLDER_H_
#define CKPTD_CLIENT_FORMATS_PULLED_FOLDER_H_

#include "absl/status/statusor.h"
#include "ckptd/manifest.pb.h"
#include "client/formats/folder_plan.h"
#include "client/formats/model_files.h"
#include "client/formats/model_reader.h"

namespace ckptd::client {

// As PlanFolder, for all of a checkpoint that a program saved. It adds the trees and the record.
absl::StatusOr<FolderPlan> PlanPulledFolder(const std::vector<Item>& items,
                                            const v1::Summary& summary);

// Of a folder that has the record.
absl::StatusOr<Model> ReadPulledFolder(ModelFiles found);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_PULLED_FOLDER_H_

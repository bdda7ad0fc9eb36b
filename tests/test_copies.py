"""What is copied between the caller and the devices."""

import copy


def test_a_deep_copy_of_a_handle_has_objects_of_its_own(device):
    original = device.pack([{1}, {2}])
    duplicate = copy.deepcopy({"seen": original})["seen"]
    device.run(set.add, duplicate, 7)
    assert device.unpack(original) == [{1}, {2}]
    assert device.unpack(duplicate) == [{1, 7}, {2, 7}]

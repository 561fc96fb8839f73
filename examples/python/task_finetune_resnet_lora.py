"""A task file: task_finetune_resnet.py, training only LoRA adapters and the classifier.

rankone compare examples/python/task_finetune_resnet_lora.py --steps 100 --quick
"""

import peft
import task_finetune_resnet as whole

train_data, val_data, loss, metrics = whole.train_data, whole.val_data, whole.loss, whole.metrics


def model():
    convolutions = r"layer\d\.\d\.conv\d"
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules=convolutions, modules_to_save=["fc"]
    )
    return peft.get_peft_model(whole.model(), config)

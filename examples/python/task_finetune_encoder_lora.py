"""A task file: task_finetune_encoder.py, training only LoRA adapters and the classifier.

rankone compare examples/python/task_finetune_encoder_lora.py --steps 100 --quick
"""

import peft
import task_finetune_encoder as whole

train_data, val_data, loss, metrics = whole.train_data, whole.val_data, whole.loss, whole.metrics


def model():
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules="all-linear")
    return peft.get_peft_model(whole.model(), config)

refund:
  type: noul
  instructions: Is the customer asking for money back?

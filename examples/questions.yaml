# Questions for tickets.csv. Its columns of the same names are labels; they are model-labelled.
team:
  type: choice
  instructions: Which team should handle this ticket?
  criteria:
    billing: Charges, invoices and refunds
    shipping: Deliveries and lost parcels
    technical: Bugs, crashes and logging in
refund:
  type: noul
  instructions: Is the customer asking for money back?
anger:
  type: score
  instructions: How angry is the customer?
  criteria: [Calm, Annoyed, Furious]
